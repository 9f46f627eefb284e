"""What `opwatch run` was asked for, in a form that its script's workers can be handed."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import opwatch
from opwatch.distributed.launch import Launch, inheriting

if TYPE_CHECKING:
    from opwatch.config import RunConfig

_VISIBLE, _ORDERS = "CUDA_VISIBLE_DEVICES", "OPWATCH_WORKER"


@dataclass(frozen=True)
class Orders:
    config: str | None
    overrides: Sequence[str]
    #: Where the command was given. The script may have gone elsewhere since.
    folder: str
    #: In a rank that the script has started with a command line, the name of the script's launch.
    launch: str | None = None

    @classmethod
    def inherited(cls) -> Orders | None:
        """They are for this process alone, and not for its children."""
        text = os.environ.pop(_ORDERS, None)
        return None if text is None else cls(**json.loads(text))

    def as_variables(self) -> dict[str, str]:
        return {_ORDERS: json.dumps(asdict(self))}

    def monitor(self, worker_of: Launch) -> opwatch.Monitor:
        """For a worker, whose parent has hidden the other GPUs already."""
        from opwatch.config import load_config

        with contextlib.chdir(self.folder), inheriting(worker_of):
            return opwatch.Monitor(_counted_anew(load_config(self.config, self.overrides)))


def select_gpus(config: RunConfig) -> RunConfig:
    """Hide all GPUs but the selected ones, which the script then sees as 0, 1, ..."""
    selected = config.device.selected_gpus
    if not selected:
        return config
    before = os.environ.get(_VISIBLE)
    # Before anything asks CUDA, which reads the variable only once.
    os.environ[_VISIBLE] = narrow_visible(before, selected)
    import torch

    from opwatch.gpu.facts import check_selected

    if torch.cuda.device_count() < len(selected):
        del os.environ[_VISIBLE]
        os.environ.update({} if before is None else {_VISIBLE: before})
        check_selected(selected)
    return _counted_anew(config)


def _counted_anew(config: RunConfig) -> RunConfig:
    if not (selected := config.device.selected_gpus):
        return config
    device = config.device.model_copy(update={"selected_gpus": tuple(range(len(selected)))})
    return config.model_copy(update={"device": device})


def narrow_visible(visible: str | None, selected: Sequence[int]) -> str:
    """Ids count among the GPUs that are visible, so a scheduler's choice is never widened."""
    if visible is None:
        return ",".join(map(str, selected))
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return ",".join(names[index] for index in selected if index < len(names))
