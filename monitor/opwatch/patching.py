"""Replaces an attribute, and puts it back unless someone else has replaced it since."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]


def replace(owner: Any, name: str, replacement: Any) -> Undo:
    """A later patch may go on calling `replacement`, which must then do no more than pass on."""
    was_own, original = name in vars(owner), vars(owner).get(name)

    def undo() -> None:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original) if was_own else delattr(owner, name)

    setattr(owner, name, replacement)
    return undo


def wrap_method(instance: Any, name: str, around: Callable[..., Any]) -> Undo:
    """Have `instance.name(...)` call `around(original, ...)`."""
    original = getattr(instance, name)
    active = True

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    # A learning-rate scheduler takes an optimizer's `step` apart as if it were a bound method.
    wrapped.__func__ = lambda _, *args, **kwargs: wrapped(*args, **kwargs)  # type: ignore[attr-defined]
    put_back = replace(instance, name, wrapped)

    def undo() -> None:
        nonlocal active
        active = False
        put_back()

    return undo
