"""Gives the trainers of an unchanged script what their callbacks give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from opwatch import patching
from opwatch.monitor import Monitor

#: The module of each `Trainer`: a method of the process that trains, and the integration.
_TRAINERS = {
    "transformers.trainer": ("train", "transformers"),
    "lightning.pytorch.trainer.trainer": ("_run", "lightning"),
    "pytorch_lightning.trainer.trainer": ("_run", "lightning"),
}


@contextmanager
def watching(monitor: Monitor) -> Iterator[None]:
    """Enter `monitor` around code that knows nothing of it, with its loaders and trainers."""
    with monitor, lent_to_trainers(monitor):
        monitor.watch_loaders()
        yield


@contextmanager
def lent_to_trainers(monitor: Monitor) -> Iterator[None]:
    """Imports no trainer, since a script may have to set things up before it does."""
    with ExitStack() as undo:

        def patch(module: ModuleType) -> None:
            method, integration = _TRAINERS[module.__name__]
            train = _lending(monitor, getattr(module.Trainer, method), integration)
            undo.callback(patching.replace(module.Trainer, method, train))

        undo.callback(patching.when_imported(_TRAINERS, patch))
        yield


def _lending(monitor: Monitor, train: Callable[..., Any], integration: str) -> Callable[..., Any]:
    @functools.wraps(train)
    def lending(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        runtime = monitor._runtime
        # A plugin that changes the batches needs them from the loader, before the trainer.
        if runtime.is_watching and not runtime.feed.changes_batches():
            import_module(f"opwatch.integrations.{integration}").lend(monitor, trainer)
        return train(trainer, *args, **kwargs)

    return lending
