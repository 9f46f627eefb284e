"""Updates that are too small for the dtype of their weights."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from opwatch.plugin import Step, tensor_version
from opwatch_plugins.loop_check.probes import sample_of
from opwatch_plugins.loop_check.reporter import NAMES
from opwatch_plugins.loop_check.run import Check, Run

_NARROW = (torch.bfloat16, torch.float16)
_STUCK, _MOSTLY_STUCK = 0.95, 0.7  # shares of a tensor's values
_WINDOWS = 2  # in a row
_MAX_TENSORS = 256


class _Sample(NamedTuple):
    values: Tensor
    #: Which of them had a reason to move.
    pushed: Tensor
    version: int = 0


@dataclass
class _Windows:
    """Compares each look's samples with the last one's."""

    step: int = 0
    last: dict[str, _Sample] = field(default_factory=dict)
    #: For each name, the share of values that stayed in each of the latest windows.
    shares: dict[str, list[float]] = field(default_factory=dict)
    first_step: int | None = None
    peak_rate: float = 0.0
    last_rate: float = 0.0
    sampled_in: int | None = None  # an optimizer with a closure comes several times a step
    is_done: bool = False

    def add(self, step: int, samples: dict[str, _Sample], counts: bool, if_written: bool) -> None:
        earlier, self.shares = self.shares, {}
        for name, now in samples.items() if counts else ():
            if (then := self.last.get(name)) is None or then.values.shape != now.values.shape:
                continue
            pushed, same = then.pushed & now.pushed, then.values == now.values
            is_written = not if_written or then.version != now.version or not same.all()
            if is_written and int(pushed.sum()) >= min(4, len(pushed)) > 0:
                share = float(same[pushed].float().mean())
                self.shares[name] = [*earlier.get(name, ())[1 - _WINDOWS :], share]
        if not any(shares[-1] >= _MOSTLY_STUCK for shares in self.shares.values()):
            self.first_step = step
        self.step, self.last = step, samples

    def stuck(self, share: float) -> list[str]:
        whole = {name: each for name, each in self.shares.items() if len(each) == _WINDOWS}
        return [name for name, shares in whole.items() if min(shares) >= share]


class Rounding(Check):
    """Judges only while the rate is near its highest and not rising, so no warm-up or decay."""

    kinds = ("update_rounds_to_zero",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trained = weakref.WeakKeyDictionary[Optimizer, _Windows]()
        self._averages = _Windows()

    def is_resting(self) -> bool:
        return True

    def _is_due(self) -> bool:
        """A window of a single update would be too short to tell."""
        return self.run.looking and self.run.age not in (1, 2, 3)

    def before_update(self, step: Step) -> None:
        if (optimizer := step.optimizer) is None or not self._is_due():
            return
        windows = self._trained.setdefault(optimizer, _Windows())
        groups = [g for g in optimizer.param_groups if isinstance(g.get("lr"), int | float)]
        if windows.is_done or windows.sampled_in == self.run.steps or not groups:
            return
        windows.sampled_in = self.run.steps
        rate = max(group["lr"] for group in groups)
        planned = _planned(groups)
        counts = 0 < rate <= windows.last_rate and rate >= max(windows.peak_rate, planned) / 2
        windows.last_rate, windows.peak_rate = rate, max(windows.peak_rate, rate)
        names = self.run.weights.names
        chosen = [
            (names[id(p)], p, group["lr"])
            for group in groups
            for p in group["params"]
            if (p.dtype in _NARROW or group["lr"] < 1e-6 or self.run.steps <= 8) and group["lr"] > 0
            if p.grad is not None and id(p) in names
        ]
        if chosen := chosen[:: len(chosen) // _MAX_TENSORS + 1]:
            is_pytorchs = type(optimizer).__module__.startswith(("torch.", "opwatch."))
            rates = {name: own for name, _, own in chosen}
            self.read_later(
                [sample_of(each) for _, p, _ in chosen for each in (p, p.grad)],
                partial(self._judge, windows, step.index, rates, counts, is_pytorchs),
            )

    def _judge(
        self,
        windows: _Windows,
        step: int,
        rates: dict[str, float],
        counts: bool,
        is_pytorchs: bool,
        read: list[Tensor],
    ) -> None:
        samples = {}
        for name, values, gradient in zip(rates, read[::2], read[1::2], strict=True):
            if values.shape == gradient.shape and values.is_floating_point():
                pushed = (gradient != 0) & gradient.isfinite()
                if (
                    values.dtype not in _NARROW
                ):  # then only if even a step of the whole rate is lost
                    pushed &= values.abs() * torch.finfo(values.dtype).eps > 4 * rates[name]
                samples[name] = _Sample(values, pushed & (values != 0))
        windows.add(step, samples, counts, if_written=False)
        names, mostly = windows.stuck(_STUCK), windows.stuck(_MOSTLY_STUCK)
        if len(mostly) >= 0.9 * len(samples):
            names = mostly
        if not names or windows.is_done:
            return
        windows.is_done = True
        values, rate = samples[names[0]].values, rates[names[0]]
        advice = "Raise the learning rate."
        if values.dtype in _NARROW:
            advice = "Keep these weights in float32 and use torch.autocast, or use master weights."
        # Other optimizers may carry what is lost over to later updates, as Kahan summation does.
        self._report(windows, names, f"at a learning rate of {rate:.3g}", advice, not is_pytorchs)

    def on_step_end(self, step: Step) -> None:
        """An average of the weights is a copy that the loop itself writes."""
        if not self._is_due() or self._averages.is_done:
            return
        weights = self.run.weights
        copies = {
            name: p
            for name, p in weights.named.items()
            if p.dtype in _NARROW and id(p) not in weights.held and p.grad is None
        }
        trained: dict[tuple[str, torch.Size], Tensor] = {}
        for name, p in weights.named.items() if copies else ():
            if id(p) in weights.held and p.requires_grad:
                trained |= {(tail, p.shape): p for tail in _tails(name)}
        pairs = {}
        for name, p in copies.items() if trained else ():
            keys = ((tail, p.shape) for tail in _tails(name))
            if (key := next((each for each in keys if each in trained), None)) is not None:
                pairs[name] = p, trained[key]
        if chosen := list(pairs.items())[:: len(pairs) // _MAX_TENSORS + 1]:
            versions = {name: tensor_version(pair[0]) for name, pair in chosen}
            self.read_later(
                [sample_of(each) for _, pair in chosen for each in pair],
                partial(self._judge_averages, step.index, versions),
            )

    def _judge_averages(self, step: int, versions: dict[str, int], read: list[Tensor]) -> None:
        samples = {
            name: _Sample(values, values != source.to(values.dtype), versions[name])
            for name, values, source in zip(versions, read[::2], read[1::2], strict=True)
            if values.shape == source.shape
        }
        windows = self._averages
        windows.add(step, samples, counts=True, if_written=True)
        if (names := windows.stuck(_MOSTLY_STUCK)) and not windows.is_done:
            windows.is_done = True
            advice = "Keep the average of the weights in float32."
            self._report(windows, names, "as the loop moves them towards the trained ones", advice)

    def _report(
        self, windows: _Windows, names: list[str], when: str, advice: str, meant: bool = False
    ) -> None:
        share = sum(windows.shares[name][-1] for name in names) / len(names)
        dtype = str(windows.last[names[0]].values.dtype).removeprefix("torch.")
        self.report(
            "update_rounds_to_zero",
            f"{share:.0%} of the sampled values of {NAMES} do not change {when}: the updates are "
            f"too small for {dtype}",
            advice,
            cause=tuple(names),
            meant=meant,
            step=windows.first_step,
            parameters=names,
            evidence={"dtype": dtype, "unchanged_share": share, "until_step": windows.step},
        )


def _planned(groups: list[dict[str, object]]) -> float:
    """The rate from which a scheduler began."""
    rates = (group.get("initial_lr") for group in groups)
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


def _tails(name: str) -> list[str]:
    """A copy's name is the original's under another first part or two, or with a `'`."""
    parts = name.rstrip("'").split(".")
    return [".".join(parts[start:]) for start in range(min(len(parts), 3))]
