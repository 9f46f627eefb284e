"""Gets between a trainer and one of its methods, where its callbacks say too little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opwatch import patching
from opwatch.errors import OpwatchError


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> patching.Undo:
    """Have `owner.name(...)` call `around(original, ...)`."""
    if not hasattr(owner, name):
        raise OpwatchError(
            f"OpwatchCallback does not support this version of {type(owner).__name__}, which has "
            f"no {name}. `opwatch run` works without the callback"
        )
    return patching.wrap_method(owner, name, around)
