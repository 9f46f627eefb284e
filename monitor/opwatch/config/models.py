"""The settings of a run."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator


def _listed(keys: Any) -> Any:
    if isinstance(keys, list | tuple):
        return keys
    return [str(keys) if type(keys) is int else keys]


def _gpu_ids(selection: Any) -> tuple[int, ...]:
    if isinstance(selection, str):
        selection = selection.split(",") if selection.strip() else []
    elif not isinstance(selection, list | tuple):
        selection = [] if selection is None else [selection]
    ids: list[int] = []
    for text in (str(item).strip() for item in selection):
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise ValueError(f'{text!r} is not a GPU id; write whole numbers from 0, like "0,1"')
        if int(text) in ids:
            raise ValueError(f"GPU {int(text)} is listed twice")
        ids.append(int(text))
    return tuple(ids)


BatchKey = Annotated[str, Field(min_length=1)]
BatchKeys = Annotated[
    tuple[BatchKey, ...], BeforeValidator(_listed, json_schema_input_type=str | int | list[str])
]
GpuIds = Annotated[
    tuple[int, ...], BeforeValidator(_gpu_ids, json_schema_input_type=str | int | list[int] | None)
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Ragged(_Section):
    """How a flat field divides into samples. Several keys are levels, the outermost first."""

    offsets: BatchKeys = Field(
        default=(), description="The batch key that holds where each row starts."
    )
    lengths: BatchKeys = Field(
        default=(), description="The batch key that holds each row's length."
    )

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.offsets) == bool(self.lengths):
            raise ValueError("give exactly one of offsets and lengths")
        return self


class DeviceConfig(_Section):
    """Which GPUs the run uses, and how much of them the monitor may take."""

    selected_gpus: GpuIds = Field(
        default=(),
        description="The visible GPUs that `opwatch run` gives the script. Empty means all.",
    )
    memory_fraction: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Caps the monitor's memory at this share of what is free.",
    )
    memory_mb: float | None = Field(
        default=None, gt=0, description="Caps the monitor's memory on each GPU, in MiB."
    )
    tf32: bool | None = Field(default=None, description="Switches TF32 math on or off for the run.")

    @model_validator(mode="after")
    def _one_cap(self) -> Self:
        if self.memory_fraction is not None and self.memory_mb is not None:
            raise ValueError("give memory_fraction or memory_mb, not both")
        return self


class Settings(_Section):
    """Everything at the top level but `plugins`."""

    run_dir: Path | None = Field(
        default=None,
        description="The folder for events and files. The default is a new one under runs/.",
    )
    sample_id: BatchKey | None = Field(
        default=None, description="The batch key that holds sample ids."
    )
    sample_content: BatchKey | None = Field(
        default=None, description="The batch key that holds a line of text for each sample."
    )
    ragged: dict[str, Ragged] = Field(
        default_factory=dict, description="The batch keys that hold flat values of uneven rows."
    )
    decide: Literal["now", "late"] = Field(
        default="now",
        description="With `late`, the host [reads a step's flags](monitor.md#deciding-late) only "
        "during the next step.",
    )
    device: DeviceConfig = DeviceConfig()

    @field_validator("run_dir", mode="before")
    @classmethod
    def _names_a_folder(cls, path: Any) -> Any:
        if isinstance(path, str) and (not path.strip() or re.search(r"[\x00-\x1f]", path)):
            raise ValueError(f"{path!r} is not a folder name")
        if not isinstance(path, str | Path):
            return path
        try:
            os.fsencode(path)
            return Path(path).expanduser()
        except UnicodeEncodeError as error:
            problem = f"{str(path)!r} cannot name a folder where file names are {error.encoding}"
            raise ValueError(problem) from None
        except RuntimeError:
            raise ValueError(f"the home folder in {str(path)!r} is unknown") from None


OnError = Literal["raise", "disable"]


class Handling(_Section):
    """What every plugin takes beside its own options and `use`."""

    on_error: OnError = Field(
        default="raise", description="Whether the plugin's exception stops the run or the plugin."
    )


@dataclass(frozen=True)
class PluginEntry:
    """One instance of a plugin. `use` is the name of its entry point, or `module:Class`."""

    key: str
    use: str
    plugin_class: type
    options: BaseModel | None
    on_error: OnError = "raise"

    def resolved(self) -> dict[str, Any]:
        head = {} if self.use == self.key else {"use": self.use}
        head["on_error"] = self.on_error
        if self.options is None:
            return head
        return head | self.options.model_dump(
            mode="json", by_alias=True, round_trip=True, fallback=str
        )


class RunConfig(Settings):
    """A whole config, as `load_config` returns it."""

    plugins: dict[str, PluginEntry] = Field(default_factory=dict)

    def resolved(self) -> dict[str, Any]:
        """Plain values with every default filled in, which load to the same config."""
        plugins = {key: entry.resolved() for key, entry in self.plugins.items()}
        return self.model_dump(mode="json", exclude={"plugins"}) | {"plugins": plugins}
