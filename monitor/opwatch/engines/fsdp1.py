"""One unit of FullyShardedDataParallel, with its flat parameter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from opwatch import _torch
from opwatch.engines.engine import Engine, Piece


class FlatUnit(Engine):
    """The optimizer holds the flat parameter, or with `use_orig_params` the views of it."""

    name = "FSDP1"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._runs: list[tuple[int, int]] = []  # each piece's offset in the shard, and its length

    def pieces(self) -> Iterator[Piece]:
        flat = _torch.flat_unit(self.module())
        values, parts = flat.shard.detach(), _torch.flat_parts(flat.parameter)
        self._runs = [(part.offset, part.length) for part in parts]
        for at, part in enumerate(parts):
            own = flat.originals[at] if flat.originals else flat.parameter
            yield Piece(
                places=part.places,
                known_as=(id(own), id(flat.parameter)),
                values=values.narrow(0, part.offset, part.length),
                shape=part.shape,
                strides=part.strides,
                start=part.start,
                group=flat.group,
                requires_grad=own.requires_grad,
                holder=id(own),
                offset=0 if flat.originals else part.offset,
            )

    def marks(self) -> Any:
        flat = _torch.flat_unit(self.module())
        trained = [each.requires_grad for each in flat.originals or [flat.parameter]]
        return flat.shard.data_ptr(), trained

    def memory(self) -> Tensor:
        """The tensor that goes when the script moves the unit's shard elsewhere."""
        return _torch.flat_unit(self.module()).shard

    def gradients(self) -> list[Tensor | None]:
        flat = _torch.flat_unit(self.module())
        whole = flat.parameter.grad
        if whole is not None and whole.shape != flat.shard.shape:  # `no_sync()` has left it whole
            return [None] * len(self._runs)
        if not flat.originals:
            return [None if whole is None else whole.narrow(0, *run) for run in self._runs]
        # A parameter of which this rank has nothing has no gradient here either.
        nothing = None if whole is None else whole[:0]
        return [
            each.grad if length or not each.requires_grad else nothing
            for each, (_, length) in zip(flat.originals, self._runs, strict=True)
        ]

    def set_aside(self, undo: ExitStack) -> None:
        undo.callback(_torch.set_flat_gradients_aside(self.module()))
