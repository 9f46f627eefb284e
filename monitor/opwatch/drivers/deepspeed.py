"""Listens to DeepSpeed's engine, which scales, reduces and updates by itself."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from opwatch.drivers.driver import Driver
from opwatch.drivers.protocol import Core
from opwatch.drivers.updates import Updates
from opwatch.engines import deepspeed
from opwatch.recovery.controls import ZeroUpdate

Handler = Callable[..., Any]


class Patcher(Protocol):
    def __call__(self, owner: Any, name: str, handler: Handler) -> None:
        """While the loop is watched, `handler` is called instead, with the original first."""


class DeepSpeedDriver:
    """The engine calls PyTorch's backward itself, so only what surrounds that is reported here."""

    def __init__(
        self,
        core: Core,
        driver: Callable[[], Driver],
        updates: Updates,
        note_scaled: Callable[[Tensor, Tensor, Tensor], None],
    ) -> None:
        self._core, self._driver, self._updates = core, driver, updates
        self._note_scaled, self._suspended = note_scaled, core.bus.suspended
        self._scale: Tensor | None = None  # of the engine whose loss is being scaled
        self._raised: list[Exception] = []

    def install(self, loaded: ModuleType, patch: Patcher) -> None:
        kind = loaded.DeepSpeedEngine
        handlers: dict[str, Handler] = {
            "__init__": self._build,
            "destroy": self._destroy,
            "offload_states": self._move,
            "reload_states": self._move,
            "scale": self._following(self._scaling),
            "backward": self._following(self._backward),
            deepspeed.REDUCE: self._following(self._reduce),
            "step": self._step,
            deepspeed.UPDATE: self._following(self._update),
        }
        for name in handlers.keys() & vars(kind).keys():  # An old release is refused later on.
            patch(kind, name, handlers[name])
        if hasattr(zero := getattr(loaded, "ZeROOptimizer", None), "scale_if_loss"):
            patch(zero, "scale_if_loss", self._multiply)
        if dist.is_initialized():  # Otherwise there can be no engine yet.
            for each in gc.get_referrers(kind, *kind.__subclasses__()):
                if isinstance(each, kind) and deepspeed.is_in_use(each):
                    self._notice(each)

    # Engines

    def _notice(self, engine: Any) -> deepspeed.Zero | None:
        """None for one that cannot be followed."""
        shards = self._core.models.shards
        if shards.engine_of(engine) is None and not deepspeed.unsupported(engine):
            with self._suspended():
                shards.add(followed := deepspeed.follow(engine))
                if engine.basic_optimizer is not None:
                    self._core.optimizers.note_engines(engine.basic_optimizer, followed)
        return shards.engine_of(engine)  # type: ignore[return-value]

    def _following(self, handler: Handler) -> Handler:
        """`handler` gets what follows the engine, in the place of the engine."""

        def handle(original: Handler, engine: Any, *args: Any, **kwargs: Any) -> Any:
            call = partial(original, engine, *args, **kwargs)
            if (followed := self._notice(engine)) is not None:
                return handler(call, followed)
            with self._suspended():
                self._core.models.refuse(deepspeed.unsupported(engine) or "")
            return call()

        return handle

    def _build(self, original: Handler, engine: Any, *args: Any, **kwargs: Any) -> None:
        with self._suspended(differentiable=True):
            original(engine, *args, **kwargs)
            self._notice(engine)

    def _destroy(self, original: Handler, engine: Any) -> None:
        self._core.models.shards.remove(id(engine))
        original(engine)

    def _move(self, original: Handler, engine: Any, *args: Any, **kwargs: Any) -> Any:
        with self._suspended():
            self._core.models.shards.release(engine)
            return original(engine, *args, **kwargs)

    # Backward

    def _backward(self, call: Handler, followed: deepspeed.Zero) -> Any:
        followed.in_own_backward = True
        try:
            return self._scaling(call, followed)
        finally:
            followed.in_own_backward = False

    def _scaling(self, call: Handler, followed: deepspeed.Zero) -> Any:
        with self._suspended():
            self._scale = followed.loss_scale()
        try:
            return call()
        finally:
            self._scale = None

    def _multiply(self, original: Handler, optimizer: Any, loss: Any) -> Any:
        scaled = original(optimizer, loss)
        if self._scale is not None and scaled is not loss:
            self._note_scaled(loss, scaled, self._scale)
        return scaled

    def _reduce(self, call: Handler, followed: deepspeed.Zero) -> None:
        """It is a part of the backward, though it may come after PyTorch's has returned."""
        locator, followed.divides_loss = self._core.bus.locator, followed.in_own_backward
        before, locator.in_backward = locator.in_backward, True
        try:
            with self._core.tape.lifted():
                call()
        finally:
            locator.in_backward = before

    # Updates

    def _step(self, original: Handler, engine: Any, *args: Any, **kwargs: Any) -> None:
        """A plugin's error waits until the engine has counted the batch, so a loop can go on."""
        with self._core.tape.lifted():
            original(engine, *args, **kwargs)
        if self._raised:
            raise self._raised.pop()

    def _update(self, call: Handler, followed: deepspeed.Zero) -> None:
        driver, runs = self._driver(), False
        with ExitStack() as undo:
            with self._suspended():
                if not driver.optimizer_called(followed.basic_optimizer, has_closure=True):
                    call()
                    return
                control = ZeroUpdate(followed, undo)
                try:
                    runs = driver.update_began(control)
                except Exception as error:
                    self._raised.append(error)
            undo.enter_context(self._updates.by_engine())
            if runs:
                call()
                control.ran(followed.was_applied)
            else:
                with self._suspended(), followed.withholding():
                    call()
        if not self._raised:
            with self._suspended():
                driver.update_ended()
