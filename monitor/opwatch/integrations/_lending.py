"""Gives the trainers of an unchanged script what their callbacks give."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from opwatch import patching
from opwatch.monitor import Monitor

#: The module of each `Trainer`: the method that trains, and the integration that can `lend`.
_TRAINERS = {
    "transformers.trainer": ("train", "transformers"),
    "lightning.pytorch.trainer.trainer": ("fit", "lightning"),
    "pytorch_lightning.trainer.trainer": ("fit", "lightning"),
}


@contextmanager
def lent_to_trainers(monitor: Monitor) -> Iterator[None]:
    """Imports no trainer, since a script may have to set things up before it does."""
    with ExitStack() as undo:

        def patch(module: ModuleType) -> None:
            method, integration = _TRAINERS[module.__name__]
            train = _lending(monitor, getattr(module.Trainer, method), integration)
            undo.callback(patching.replace(module.Trainer, method, train))

        for name in _TRAINERS.keys() & sys.modules.keys():
            patch(sys.modules[name])
        sys.meta_path.insert(0, finder := _AfterImport(patch))
        try:
            yield
        finally:
            sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


def _lending(monitor: Monitor, train: Callable[..., Any], integration: str) -> Callable[..., Any]:
    @functools.wraps(train)
    def lending(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        runtime = monitor._runtime
        # A plugin that changes the batches needs them from the loader, before the trainer.
        if runtime.is_watching and not list(runtime.host.having("wrap_batches")):
            import_module(f"opwatch.integrations.{integration}").lend(monitor, trainer)
        return train(trainer, *args, **kwargs)

    return lending


class _AfterImport:
    """An entry of `sys.meta_path` that calls `then` with a trainer's module once that has run."""

    def __init__(self, then: Callable[[ModuleType], None]) -> None:
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _TRAINERS else None
        if spec is not None:

            def execute(original: Callable[[ModuleType], None], module: ModuleType) -> None:
                put_back()
                original(module)
                self._then(module)

            put_back = patching.wrap_method(spec.loader, "exec_module", execute)
        return spec
