"""What becomes of a plugin's exceptions."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from opwatch.distributed.groups import is_distributed
from opwatch.errors import ConfigError, OpwatchError, PluginError, StoppedByCheck

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")

#: The guard of the plugin whose hook is running on this thread.
running: ContextVar[Guard | None] = ContextVar("running", default=None)


class Guard:
    """Stands between the monitor and one plugin's code.

    An `optional` plugin is disabled by its first exception: `disable` gets both.
    A `guest` has joined a running job, which nothing that it does may stop or change.
    """

    def __init__(
        self,
        key: str,
        optional: bool,
        step: Callable[[], int],
        disable: Callable[[PluginError, Exception], None],
        guest: bool = False,
    ) -> None:
        self.key, self.optional, self.guest = key, optional or guest, guest
        #: It has asked to replace a tensor or the batches, or to skip or repeat a step.
        self.intervenes = False
        #: What disabled the plugin. It holds no frame, and so no tensor.
        self.failure: PluginError | None = None
        self._step, self._disable = step, disable
        self._lock = threading.Lock()

    def wrap(self, hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which returns None instead once the plugin is disabled."""
        return lambda *args: None if self.failure else self.call(hook, function, *args)

    def call(self, hook: str, function: Callable[..., Any], *args: Any) -> Any:
        outer = running.set(self)
        try:
            return function(*args)
        except Exception as error:
            self.failed(hook, error)
            return None
        finally:
            running.reset(outer)

    def failed(self, hook: str, error: Exception) -> None:
        """Raise what the loop is to see, or return with the plugin disabled."""
        if error is self.failure:  # its `on_close` raised what it was given
            return
        is_verdict = isinstance(error, StoppedByCheck) and not self.guest
        if is_verdict or isinstance(error, PluginError) or _is_checkpoints_own(error):
            raise error
        step = self._step()
        stays_itself = isinstance(error, ConfigError if self.optional else OpwatchError)
        if not self.guest and (stays_itself or _is_the_runs_trouble(error)):
            if not any(note.startswith("raised by") for note in getattr(error, "__notes__", ())):
                error.add_note(f"raised by the plugin {self.key!r} in {hook} at step {step}")
            raise error
        problem = f"{type(error).__name__}: {error}".removesuffix(": ")
        if not self.optional:
            raise PluginError(self.key, hook, step, problem) from error
        with self._lock:  # several of autograd's threads can fail at once
            if self.failure is None:
                self.failure = PluginError(self.key, hook, step, problem)
                self._disable(self.failure, error)

    def intervene(self) -> None:
        self.intervenes = True
        if self.guest:
            raise ConfigError("a plugin that joins a running job cannot change its training")

    def needs_every_rank(self, action: str) -> None:
        """Refuse what the other ranks would wait for, or part over, if one rank left it out."""
        if self.guest and is_distributed():
            raise ConfigError(f"a plugin that {action} cannot join a job of several ranks")
        if self.optional and is_distributed():
            raise ConfigError(
                f"{self.key}: on_error: disable cannot work on several ranks for a plugin that "
                f"{action}, since the others would not know that one has dropped it. "
                "Use on_error: raise"
            )


def _is_checkpoints_own(error: Exception) -> bool:
    """An activation checkpoint ends its recomputation by raising, maybe inside a transform."""
    return type(error).__module__ == "torch.utils.checkpoint"


def _is_the_runs_trouble(error: Exception) -> bool:
    """Loops recover from a lack of memory or a lost rank, and know them by type and text."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if dist.is_available() and isinstance(error, dist.DistError):
        return True
    signs = (*_OUT_OF_MEMORY, "gloo/transport")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
