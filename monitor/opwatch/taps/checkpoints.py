"""Knows a call again when an activation checkpoint recomputes it."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

from opwatch import _torch

T = TypeVar("T")
MAX_CALLS = 4096
_REENTRANT = "reentrant"


def region() -> object | None:
    """Stands for the checkpoint that the running code may be in."""
    if _torch.in_custom_function():
        return _REENTRANT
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
        """Call it once for each call that `recall` did not know."""
        if self._recalled:  # their backward is over
            kept = (entry for entry in self._entries if id(entry) not in self._recalled)
            self._entries, self._recalled = deque(kept, maxlen=MAX_CALLS), set()
            self._node, self._last = -1, None
        if (current := region()) is not None:
            self._entries.append(_Entry(current, _torch.next_node_number(), value))

    def recall(self) -> T | None:
        """The value of the call that is being recomputed now, if one is."""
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
        if _torch.saved_tensor_hook() is not None:
            before = [e for e in self._entries if e.region != _REENTRANT and e.node <= node]
            if before:
                return [entry for entry in self._entries if entry.region == before[-1].region]
        return [e for e in self._entries if e.region == _REENTRANT and e.node > node]
