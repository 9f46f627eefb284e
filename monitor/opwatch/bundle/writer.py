"""Saves a bundle."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from opwatch.bundle.encoding import INDEX_FILE, TENSOR_FILE, VERSION, Packer, Unfit
from opwatch.finding import Finding
from opwatch.steps.passes import Pass
from opwatch.tensors.rng import RandomState


class OpCall(NamedTuple):
    """One call of an op, for `save_bundle`."""

    #: The op and its arguments.
    name: str
    overload: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def save_bundle(
    folder: Path,
    finding: Finding,
    of_pass: Pass | None,
    call: OpCall | str,
    max_bytes: int,
) -> Finding:
    """Write a [bundle](nan_check.md#bundles) into the new `folder`, and return its finding.

    `call` is an `OpCall`, or the reason that there is none.
    """
    finding = replace(finding, bundle=str(folder))
    packer = Packer(max_bytes)
    left_out = {"op": call} if isinstance(call, str) else {}
    index: dict[str, Any] = {"version": VERSION, "torch": str(torch.__version__)}
    index |= {"finding": finding.to_dict(), "left_out": left_out, "batch": {}}

    def add(into: dict[str, Any], key: str, value: Any, label: str) -> None:
        try:
            into[key] = packer.pack_whole(value)
        except Unfit as reason:
            left_out[label] = str(reason)

    calls = [] if of_pass is None else of_pass.recording.calls
    add(index, "random", _stored(calls[0].random_before if calls else RandomState.now()), "random")
    if not isinstance(call, str):
        add(index, "op", call._asdict(), "op")
    for key, value in () if of_pass is None else of_pass.fields.items():
        add(index["batch"], key, value, f"batch:{key}")

    folder.mkdir(parents=True)
    try:
        save_file(packer.tensors, folder / TENSOR_FILE)
        (folder / INDEX_FILE).write_text(json.dumps(index, allow_nan=False), encoding="utf-8")
        # `save_file` lets only the owner read, whatever the umask.
        with suppress(OSError):  # Some file systems have no modes.
            shutil.copymode(folder / INDEX_FILE, folder / TENSOR_FILE)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise OSError(str(error)) from error
    return finding


def _stored(state: RandomState) -> dict[str, Any]:
    """The current GPU's comes first. NumPy's default generator has the form of a tuple."""
    current = torch.cuda.current_device() if state.cuda else 0
    cuda = dict(sorted(state.cuda.items(), key=lambda item: item[0] != current))
    numpy: Any = state.numpy
    if numpy["bit_generator"] == "MT19937":
        own = numpy["state"]
        numpy = "MT19937", own["key"], own["pos"], numpy["has_gauss"], numpy["gauss"]
    return {"cpu": state.cpu, "cuda": cuda, "python": state.python, "numpy": numpy}
