"""A learning rate that has fallen to nothing."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from opwatch_plugins.loop_check.run import Check, Run

_NOTHING = 5e-5  # of the highest rate; four tenfold cuts are a schedule that people choose
_USABLE = 1e-5  # people train at such a rate, whatever came before
_LEAST_UPDATES, _LEAST_FROM_ZERO = 25, 200
_READ_EVERY = 8  # updates, for a rate on the GPU


@dataclass
class _History:
    peak: float = 0.0
    #: The rate from which a scheduler began, and the latest.
    planned: float = 0.0
    rate: float = 0.0
    #: The step and the optimizer's update from which the rate has been nothing, and its line.
    since: tuple[int, int, str | None] | None = None
    #: The rate from which it has climbed, unless it has fallen since.
    climbs_from: float | None = None
    updates: int = 0
    step: int = 0

    def move_to(self, rate: float) -> None:
        """A range test climbs far too high, and drops to a rate that it passed on the way."""
        if rate > self.rate:
            self.climbs_from = self.climbs_from or self.rate
        elif rate < self.rate:
            if self.climbs_from and self.climbs_from <= rate < self.rate / 100:
                self.peak = rate
            self.climbs_from = None
        self.rate, self.peak = rate, max(self.peak, rate)


class Rates(Check):
    """A schedule may end at zero, so the run must go on for half as long again."""

    kinds = ("learning_rate_vanished",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._histories = weakref.WeakKeyDictionary[Optimizer, _History]()
        self._from_zero: dict[int, _History] = {}  # these outlive their optimizers

    def after_update(self, optimizer: Optimizer) -> None:
        if (history := self._histories.get(optimizer)) is None:
            planned = [group.get("initial_lr") for group in optimizer.param_groups]
            history = self._histories[optimizer] = _History()
            history.planned = max((each for each in planned if isinstance(each, float)), default=0)
        history.updates += 1
        history.step = self.context.step
        rates = [group.get("lr") for group in optimizer.param_groups]
        if all(isinstance(rate, int | float) for rate in rates):
            self._follow(history, max(rates, default=0.0), has_source=True)  # type: ignore[type-var,arg-type]
        elif history.updates % _READ_EVERY == 1 and None not in rates:
            numbers = [rate for rate in rates if isinstance(rate, int | float)]
            tensors = [rate for rate in rates if isinstance(rate, Tensor)]
            self.read_later(tensors, partial(self._arrived, history, numbers))

    def finish(self) -> None:
        for history in self._from_zero.values():
            if history.updates >= _LEAST_UPDATES:
                self._report(history)

    def _arrived(self, history: _History, numbers: list[float], rates: list[Tensor]) -> None:
        if rates:
            self._follow(history, max([*numbers, *(float(e.max()) for e in rates)]), False)

    def _follow(self, history: _History, rate: float, has_source: bool) -> None:
        if rate != history.rate:
            history.move_to(rate)
        if rate >= _USABLE or rate > _NOTHING * history.peak:
            if history.since is not None:
                history.since = None
                self._from_zero.pop(id(history), None)
            return
        if history.since is None:
            source = self.context.source() if has_source else None
            history.since = history.step, history.updates, source
            if not history.peak and history.planned and len(self._from_zero) < 16:
                self._from_zero[id(history)] = history
        step, update, _ = history.since
        least = _LEAST_UPDATES if history.peak else _LEAST_FROM_ZERO
        if history.updates - update >= least and history.step - step >= step / 2:
            self._report(history)

    def _report(self, history: _History) -> None:
        assert history.since is not None
        step, _, source = history.since
        if history.peak:
            what = f"fell from {history.peak:.3g} to nothing by step {step}"
            advice = (
                "Check that the scheduler steps in the unit of its settings, epochs or updates, "
                "and that its length is that of the run."
            )
        else:
            what, advice = "has been 0 from the start", "Call scheduler.step() after each update."
        others_learn = any(e.since is None and e.step > step for e in self._histories.values())
        self.report(
            "learning_rate_vanished",
            f"the learning rate {what}, and is {history.rate:.3g} at step {history.step}",
            advice,
            cause=bool(history.peak),
            meant=others_learn or not (history.peak or history.planned),
            step=step,
            source=source,
            evidence={"lr": history.rate, "highest_lr": history.peak, "until_step": history.step},
        )
