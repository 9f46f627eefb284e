"""Numbers the calls of each module in a step, and knows them again when they are recomputed."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

from opwatch import _torch
from opwatch.batches.batch import Batch


@dataclass(slots=True)
class Call:
    number: int
    batch: Batch | None
    training: bool
    recomputed: bool = False


@dataclass(slots=True)
class _Checkpointed:
    call: Call
    region: object
    node: int  # the number that autograd's next node had at the call
    recomputed: bool = False


class Numbering:
    def __init__(self) -> None:
        self._counts: Counter[tuple[bool, str]] = Counter()
        self._checkpointed: dict[str, list[_Checkpointed]] = defaultdict(list)

    def restart_evaluation(self) -> None:
        self._counts = Counter({key: n for key, n in self._counts.items() if key[0]})

    def next(self, name: str, batch: Batch | None, training: bool) -> Call:
        number = self._counts[training, name]
        self._counts[training, name] = number + 1
        return Call(number, batch, training)

    def call(self, name: str, batch: Batch | None, training: bool) -> Call:
        """Like `next`, for something that a checkpoint may run again."""
        if (node := _torch.current_node()) is not None:
            return self._again(name, _torch.node_number(node)) or Call(0, batch, True, True)
        call, position = self.next(name, batch, training), _torch.next_node_number()
        region = position if _torch.in_custom_function() else _torch.saved_tensor_hook()
        if region is not None and training:
            marker = region if isinstance(region, int) else weakref.ref(region)
            self._checkpointed[name].append(_Checkpointed(call, marker, position))
        return call

    def _again(self, name: str, node: int) -> Call | None:
        """Backward visits regions last to first, and each runs its calls first to last."""
        calls = self._checkpointed[name]
        # A reentrant checkpoint's own node comes just before its calls; any other comes after.
        reached = [c for c in calls if c.node <= node or c.region == node + 1] or calls
        if not reached:
            return None
        region = [each for each in calls if each.region == reached[-1].region]
        if all(each.recomputed for each in region):  # a second backward
            for each in region:
                each.recomputed = False
        first = next(each for each in region if not each.recomputed)
        first.recomputed = True
        return Call(first.call.number, first.call.batch, True, recomputed=True)
