"""Scales and quantized weights as safetensors. docs/fake_quant.md describes the format."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from opwatch_plugins.fake_quant import weights
from opwatch_plugins.fake_quant.scheme import Scheme

VERSION = 1


class Exporter:
    """Gathers tensors on the CPU."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._described: dict[str, dict[str, Any]] = {}

    def add_scale(self, name: str, scheme: Scheme, state: Tensor | None) -> None:
        self._described[name] = {
            "format": scheme.format,
            "bits": scheme.width,
            "rounding": scheme.ties,
            "lowest": scheme.lowest,
            "highest": scheme.highest,
            "axis": -1 if scheme.group and scheme.axis is None else scheme.axis,
            "group_size": scheme.group,
        }
        if state is not None:
            self._tensors[f"{name}/scale"] = state[0].view(torch.float32).to("cpu", copy=True)

    def add_weight(self, name: str, scheme: Scheme, state: Tensor | None, weight: Tensor) -> None:
        """Without a state, the weight has its own scales."""
        if not weight.numel():
            return
        levels, step, zero, state = weights.levels_of(name, scheme, state, weight)
        if zero is not None:  # so that the weight is levels * step for every reader
            levels = levels - weights.spread(zero, scheme)
            self._tensors[f"{name}/zero_point"] = zero.to(_level_dtype(scheme))
        self._tensors[f"{name}/levels"] = levels.to(_level_dtype(scheme))
        self._tensors[f"{name}/step"] = step
        self.add_scale(name, scheme, state)

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        described = json.dumps({"version": VERSION, "tensors": self._described})
        partial = path.with_name(f"{path.name}.partial")
        try:
            # safetensors would leave a file that only its owner can read, whatever the umask.
            partial.touch()
            mode = partial.stat().st_mode
            save_file(self._tensors, partial, metadata={"opwatch.fake_quant": described})
            with suppress(OSError):  # some file systems have no modes
                partial.chmod(mode)
            partial.replace(path)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        finally:
            partial.unlink(missing_ok=True)


def _level_dtype(scheme: Scheme) -> torch.dtype:
    if scheme.format == "int":
        bits = scheme.bits + (not scheme.symmetric)
        return torch.int8 if bits <= 8 else torch.int16 if bits <= 16 else torch.int32
    # E4M3 holds every E2M1 value too.
    return torch.float8_e5m2 if scheme.format == "fp8_e5m2" else torch.float8_e4m3fn
