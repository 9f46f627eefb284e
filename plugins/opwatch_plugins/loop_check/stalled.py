"""A loop that lacks its `backward()`, or both its `zero_grad()` and its update."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import LossGraph, ModelCall, Pass, Step
from opwatch_plugins.loop_check.probes import checksum_of
from opwatch_plugins.loop_check.reporter import NAMES
from opwatch_plugins.loop_check.run import Check, Run, is_learning, parameters_of

_PROBED = 8  # weights whose values show whether anything updates them
_LEAST_UPDATES, _UPDATES = 6, 50  # if the run ends, and if it goes on
_LEAST_PASSES = 20


class _Stalled(Check):
    """Counts the loop's calls until one shows that it trains. Values have the last word."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_done = False
        self._count = self._step = 0
        self._source: str | None = None
        self._names: list[str] = []
        self._first: list[Tensor] = []
        self._latest: list[Tensor] = []

    def is_resting(self) -> bool:
        return self._is_done

    def _note(self, compares_at: int) -> None:
        """The weights are read under way, since the script may have freed them by the end."""
        self._count += 1
        if self._count in (compares_at // 2, compares_at):
            weights = self.run.weights
            trained = [p for p in weights.held.values() if p.requires_grad]
            self._first, self._latest = self._latest, list(map(checksum_of, trained[-_PROBED:]))
            self._names = [weights.names[id(p)] for p in trained if id(p) in weights.names]
        if self._count == 1:
            self._step, self._source = self.context.step, self.context.source()

    def _if_unchanged(self, message: str, advice: str) -> None:
        count = len(self._first)
        if self._is_done or not count or count != len(self._latest):
            return
        report = partial(
            self.report,
            self.kinds[0],
            message,
            advice,
            step=self._step,
            parameters=self._names,
            source=self._source,
            evidence={"calls": self._count},
        )

        def judge(read: list[Tensor]) -> None:
            if any(map(len, read)) and all(map(torch.equal, read[:count], read[count:])):
                report()

        self.read_later([*self._first, *self._latest], judge)


class NoBackward(_Stalled):
    """An update counts only after a forward pass, since loops also step to move a schedule on."""

    kinds = ("no_gradient",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._had_forward = False

    def before_forward(self, call: ModelCall) -> None:
        self._had_forward |= torch.is_grad_enabled()

    def before_backward(self, graph: LossGraph) -> None:
        self._is_done = True

    def after_update(self, optimizer: Optimizer) -> None:
        had_forward, self._had_forward = self._had_forward, False
        self._is_done = self._is_done or any(p.grad is not None for p in parameters_of(optimizer))
        if had_forward and not self._is_done and is_learning(optimizer):
            self._note(compares_at=_LEAST_UPDATES)
            if self._count == _UPDATES:
                self.finish()
                self._is_done = True

    def finish(self) -> None:
        self._if_unchanged(
            f"the optimizer holds {NAMES}, which got no gradient in {self._count} updates: "
            "backward has never run",
            "Call loss.backward(), with its parentheses, before optimizer.step().",
        )


class NoUpdate(_Stalled):
    """Until the end, the gradients may be those of one large batch."""

    kinds = ("gradients_discarded",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last: Pass | None = None

    def before_backward(self, graph: LossGraph) -> None:
        self._ask_last()
        if not self._is_done:
            self._last = self.context.current_pass
            self._note(compares_at=_LEAST_PASSES)

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        if self._last is not None:  # `Discarded` follows gradients that are cleared
            self._is_done, self._last = True, None

    def before_update(self, step: Step) -> None:
        self._is_done, self._last = True, None

    def finish(self) -> None:
        self._ask_last()
        self._if_unchanged(
            f"the gradients of {NAMES} have added up over {self._count} backward passes, and no "
            "optimizer has stepped",
            "Call optimizer.step() and optimizer.zero_grad() after backward().",
        )

    def _ask_last(self) -> None:
        """A loop that reads its gradients has a use for them."""
        last, self._last = self._last, None
        if last is not None and (last.dropped or last.gradients_read is not False):
            self._is_done = True
