"""Hears a few named ops, at no cost to the others and without a mode that code could notice."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch

Heard = Callable[[str, dict[str, Any], Any], None]

# For each op that has a kernel of ours: its listeners, and what removes the kernel.
_listeners: dict[str, tuple[OpListener, ...]] = {}
_removers: dict[str, Callable[[], None]] = {}


class OpListener:
    """Calls `function(name, arguments, result)` after each of these ops, below autograd.

    It hears the thread that has called `start`, outside backward. Compiled code stays compiled,
    and is heard only where it calls such an op instead of fusing it.
    """

    def __init__(self, names: Iterable[str], function: Heard) -> None:
        self._names = [name for name in names if _torch.aten_overload(name) is not None]
        self._function = function
        self._thread: int | None = None
        self._is_busy = False

    def start(self) -> None:
        """Begin to hear this thread. Ops are named like `topk`, or `max.dim` for an overload."""
        was_started, self._thread = self._thread is not None, threading.get_ident()
        for name in () if was_started else self._names:
            _listeners[name] = (*_listeners.get(name, ()), self)
            if name not in _removers:
                _removers[name] = _torch.listen_to_op(name, partial(OpListener._tell, name))

    def stop(self) -> None:
        """Hear no more. The ops then cost nothing again."""
        was_started, self._thread = self._thread is not None, None
        for name in self._names if was_started else ():
            _listeners[name] = tuple(each for each in _listeners[name] if each is not self)
            if not _listeners[name]:
                _removers.pop(name)()

    @staticmethod
    def _tell(name: str, arguments: dict[str, Any], result: Any) -> None:
        first = next(iter(arguments.values()))
        if _torch.current_node() is not None or not _has_values(first):
            return
        for listener in _listeners.get(name, ()):
            if listener._thread == threading.get_ident() and not listener._is_busy:
                listener._is_busy = True
                try:
                    listener._function(name, arguments, result)
                finally:
                    listener._is_busy = False


def _has_values(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or _torch.has_own_dispatch(type(tensor)):
        return False
    if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or _torch.transforms_are_active())
