"""Follows a step that the loop has captured in a CUDA graph of its own, where no Python runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from opwatch.drivers.driver import Driver
from opwatch.drivers.protocol import Core
from opwatch.recovery.controls import OptimizerUpdate


class Graphs:
    """A capture computes nothing, so it runs unwatched. Each replay of an update is a step."""

    def __init__(self, core: Core, driver: Callable[[], Driver]) -> None:
        self._core, self._driver = core, driver
        self._capture = ExitStack()
        self._optimizers = WeakIdKeyDictionary()  # a graph -> those that step in it

    def capture_begin(self, original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        stepping: list[Optimizer] = []
        self._optimizers[graph] = stepping
        with ExitStack() as capture:
            capture.enter_context(self._core.bus.suspended(differentiable=True))
            capture.enter_context(
                register_optimizer_step_pre_hook(lambda each, *_: stepping.append(each))
            )
            original(graph, *args, **kwargs)
            self._capture = capture.pop_all()

    def capture_end(self, original: Any, graph: Any) -> None:
        with self._capture:
            original(graph)

    def replay(self, original: Any, graph: Any) -> None:
        original(graph)
        if optimizers := self._optimizers.get(graph):
            with self._core.bus.suspended():
                for optimizer in dict.fromkeys(optimizers):
                    self._driver().report_update(OptimizerUpdate(optimizer, captured=True))
