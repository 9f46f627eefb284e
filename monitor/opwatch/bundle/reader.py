"""Opens a bundle on the CPU."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from opwatch.bundle.cpu_ops import on_cpu
from opwatch.bundle.encoding import INDEX_FILE, TENSOR_FILE, VERSION, unpack
from opwatch.errors import OpwatchError
from opwatch.finding import Finding
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import map_tensors


@dataclass(frozen=True)
class Bundle:
    """What `load_bundle` gives: a [finding's tensors](nan_check.md#bundles), on the CPU."""

    #: The `Finding`.
    finding: Finding
    #: The batch's fields, by dotted key.
    batch: dict[str, Any]
    #: The arguments of the op that went wrong, as they were before it ran.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: What passed the size cap or would need pickle, with the reason.
    left_out: dict[str, str]
    _op: tuple[str, str] | None = field(repr=False)
    _random: dict[str, Any] | None = field(repr=False)

    def rerun(self) -> Any:
        """Run that op on copies of its arguments, and return what it returns or writes."""
        if self._op is None:
            raise OpwatchError(f"the bundle holds no op to rerun: {self.left_out['op']}")
        args, kwargs = map_tensors((self.args, self.kwargs), lambda _, tensor: tensor.clone())
        return on_cpu(*self._op, args, kwargs)

    def restore_random(self) -> None:
        """Set PyTorch's, NumPy's and Python's generators as they were before the model's call."""
        if self._random is None:
            raise OpwatchError(f"the bundle holds no random state: {self.left_out['random']}")
        version, words, gauss = self._random["python"]
        numpy = map_tensors(self._random["numpy"], lambda _, tensor: tensor.numpy())
        if isinstance(numpy, list):
            name, key, pos, has_gauss, cached = numpy
            numpy = {"bit_generator": name, "state": {"key": key, "pos": pos}}
            numpy |= {"has_gauss": has_gauss, "gauss": cached}
        saved, cuda = self._random["cuda"], {}
        if saved and torch.cuda.is_initialized():
            cuda = {int(at): saved[at] for at in saved if int(at) < torch.cuda.device_count()}
            cuda[torch.cuda.current_device()] = next(iter(saved.values()))
        RandomState(self._random["cpu"], cuda, (version, tuple(words), gauss), numpy).restore()


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Open the folder that a finding's `bundle` names. Needs no GPU."""
    folder = Path(path)
    try:
        index = json.loads((folder / INDEX_FILE).read_bytes())
        if index["version"] > VERSION:
            raise OpwatchError(
                f"{folder} is a bundle of version {index['version']}, and this opwatch reads up "
                f"to {VERSION}; upgrade it"
            )
        tensors = load((folder / TENSOR_FILE).read_bytes())  # `load_file` needs a UTF-8 path
        op = unpack(index.get("op"), tensors)
        return Bundle(
            Finding.from_dict(index["finding"]),
            {key: unpack(value, tensors) for key, value in index["batch"].items()},
            tuple(op["args"]) if op else (),
            op["kwargs"] if op else {},
            index["left_out"],
            (op["name"], op["overload"]) if op else None,
            unpack(index.get("random"), tensors),
        )
    except (FileNotFoundError, NotADirectoryError) as error:
        raise OpwatchError(
            f"{folder} is not a bundle, a folder with {INDEX_FILE} and {TENSOR_FILE}"
        ) from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise OpwatchError(f"cannot read the bundle {folder}: {error!r}") from error
