"""Notices a loop that permutes the samples after the model has been given them.

A model may sort its batch by length, or a loss its elements. Rows are then no longer where the
model's input has them, and nothing but the ops shows that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.batches.arrangement import Permuted
from opwatch.bus.listener import OpListener

_PASSES, _MOST = 3, 64
_SORTS = "sort", "sort.stable", "topk"


class _Move(NamedTuple):
    order: Tensor
    is_differentiated: bool
    is_in_model: bool


class RowMoves:
    """It listens in a run's first passes, and reads what it heard when a sample is to be named."""

    def __init__(self, is_in_model: Callable[[], bool]) -> None:
        self._is_in_model = is_in_model
        self._listener = OpListener(("index.Tensor", "index_select", *_SORTS), self._hear)
        self._passes: list[list[_Move]] = []
        self._left = _PASSES
        self._rows: int | None = None  # of the pass that is being heard
        self._found = Permuted.NOTHING

    def begin(self, rows: int | None) -> None:
        """At a model call that trains."""
        if self._left and self._rows is None and rows is not None and rows > 1:
            self._left, self._rows = self._left - 1, rows
            self._passes.append([])
            self._listener.start()

    def end(self) -> None:
        if self._rows is not None:
            self._rows = None
            self._listener.stop()

    def permuted(self) -> Permuted:
        """It waits for the GPU."""
        self._found = max([self._found, *map(_left_permuted, self._passes)])
        self._passes = self._passes[-1:] if self._rows is not None else []
        return self._found

    def _hear(self, name: str, given: dict[str, Any], result: Any) -> None:
        source, moves = given["self"], self._passes[-1]
        if name in _SORTS:  # Sorting lengths moves nothing until their order is used as an index.
            orders = [result[1]] if source.requires_grad else []
        elif name == "index_select":
            orders = [given["index"]] if given["dim"] in (0, 1) else []
        else:
            orders = [each for each in given["indices"] if each is not None]
        if len(orders) == 1 and orders[0].shape == (self._rows,) and len(moves) < _MOST:
            is_of_rows = self._rows in source.shape[:2] and orders[0].dtype != torch.bool
            if is_of_rows and torch.is_grad_enabled():
                moves.append(_Move(orders[0], source.requires_grad, self._is_in_model()))


def _left_permuted(moves: list[_Move]) -> Permuted:
    """The last move may undo the first, as padding a packed sequence does."""
    listed = [(move, move.order.tolist()) for move in moves]
    real = [(move, o) for move, o in listed if o != sorted(o) == list(range(len(o)))]
    if not any(move.is_differentiated or move.is_in_model for move, _ in real):
        return Permuted.TARGETS if real else Permuted.NOTHING
    (first, there), (last, back) = real[0], real[-1]
    is_inverse = [there[at] for at in back] == sorted(there)
    is_undone = is_inverse and last.is_differentiated and last.order is not first.order
    return Permuted.NOTHING if is_undone else Permuted.ROWS
