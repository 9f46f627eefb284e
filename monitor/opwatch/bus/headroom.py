"""Keeps the edge of Python's frame stack out of hot loops.

CPython keeps frames in chunks of 16 KiB. A call that crosses a chunk's edge maps a new one and
unmaps it on return, which takes some 10 us each time. A compiled graph's frame alone can fill a
chunk, so that every tensor that it shows would pay that several times.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any, TypeVar

F = TypeVar("F")
_WORDS = 1 << 15


def with_headroom(function: F) -> F:
    """A copy whose frame is so large that its chunk has as much room again, for what it calls."""
    given: Any = function
    code = given.__code__.replace(co_stacksize=_WORDS)
    return FunctionType(code, given.__globals__, None, given.__defaults__, given.__closure__)  # type: ignore[return-value]
