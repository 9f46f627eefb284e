"""Knows a call again when an activation checkpoint recomputes it."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

from opwatch import _torch

T = TypeVar("T")
MAX_CALLS = 4096
_REENTRANT = "reentrant"


class _Thread(threading.local):
    #: While an op of a compiled graph runs: its region, and the number of the graph's node.
    place: tuple[object | None, int] | None = None
    graph_node = next_node = -1  # as of the end of the last such op


_thread = _Thread()


class InGraph:
    """Stands around an op of a compiled graph.

    A `differentiable` graph runs as the forward of an autograd Function. That would pass for a
    reentrant checkpoint, and its one node comes before the calls in it rather than after.
    """

    def __init__(self, differentiable: bool) -> None:
        self._is_own_function = differentiable and _torch.in_custom_function()

    def __enter__(self) -> None:
        self._outer = _thread.place
        if self._is_own_function:
            # The graph's earlier ops may have used numbers up.
            if (coming := _torch.next_node_number()) != _thread.next_node:
                _thread.graph_node = coming - 1
            _thread.place = _hooked_region(), _thread.graph_node

    def __exit__(self, *error: object) -> None:
        _thread.place = self._outer
        if self._is_own_function:
            _thread.next_node = _torch.next_node_number()


def region() -> object | None:
    """Stands for the checkpoint that the running code may be in."""
    if _thread.place is not None:
        return _thread.place[0]
    return _REENTRANT if _torch.in_custom_function() else _hooked_region()


def _hooked_region() -> object | None:
    hook = _torch.saved_tensor_hook()
    return None if hook is None else weakref.ref(hook)


class _Entry(NamedTuple):
    region: object
    node: int  # the number that autograd's next node had at the call
    value: Any


class CheckpointLog(Generic[T]):
    """Keeps a value for each checkpointed call of one function, to give back in backward."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=MAX_CALLS)
        self._recalled: set[int] = set()  # ids of entries
        self._node = self._turn = -1
        self._last: T | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy takes no part in this graph

    def record(self, value: T) -> None:
        """Keep `value`. Call it once for each call for which `recall()` gave None."""
        if self._recalled:  # their backward is over
            kept = (entry for entry in self._entries if id(entry) not in self._recalled)
            self._entries, self._recalled = deque(kept, maxlen=MAX_CALLS), set()
            self._node, self._last = -1, None
        if (current := region()) is not None:
            node = _torch.next_node_number() if _thread.place is None else _thread.place[1]
            self._entries.append(_Entry(current, node, value))

    def recall(self) -> T | None:
        """The value of the call that is being recomputed now, or None."""
        if not self._entries or (running := _torch.current_node()) is None:
            return None
        node = _torch.node_number(running)
        self._node, self._turn = node, self._turn + 1 if node == self._node else 0
        # Each region runs its calls first to last. One nested in it repeats the last of them.
        if entries := self._recomputed_by(node):
            entry = entries[self._turn % len(entries)]
            self._recalled.add(id(entry))
            self._last = entry.value
        return self._last

    def _recomputed_by(self, node: int) -> list[_Entry]:
        """A reentrant checkpoint's own node comes before its calls. Any other comes after."""
        if (_hooked_region() if _thread.place is None else _thread.place[0]) is not None:
            before = [e for e in self._entries if e.region != _REENTRANT and e.node <= node]
            if before:
                return [entry for entry in self._entries if entry.region == before[-1].region]
        return [e for e in self._entries if e.region == _REENTRANT and e.node > node]
