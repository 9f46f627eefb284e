"""Gets between a trainer and one of its methods, where its callbacks say too little."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opwatch.errors import OpwatchError


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Have `owner.name(...)` call `around(original, ...)`. Returns what undoes it."""
    if not hasattr(owner, name):
        raise OpwatchError(
            f"OpwatchCallback does not support this version of {type(owner).__name__}, which has "
            f"no {name}. `opwatch run` works without the callback"
        )
    original, was_own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    return lambda: setattr(owner, name, original) if was_own else delattr(owner, name)
