"""Replaces an attribute, and puts it back unless someone else has replaced it since."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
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


def when_imported(names: Collection[str], then: Callable[[ModuleType], None]) -> Undo:
    """Call `then` with each of these modules once it has run. It imports none of them."""
    for name in sorted(sys.modules.keys() & set(names)):
        then(sys.modules[name])
    sys.meta_path.insert(0, finder := _AfterImport(names, then))

    def undo() -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]

    return undo


class _AfterImport:
    """An entry of `sys.meta_path`."""

    def __init__(self, names: Collection[str], then: Callable[[ModuleType], None]) -> None:
        self._names, self._then = names, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._names else None
        if spec is not None:

            def execute(original: Callable[[ModuleType], None], module: ModuleType) -> None:
                put_back()
                original(module)
                self._then(module)

            put_back = wrap_method(spec.loader, "exec_module", execute)
        return spec
