"""The baselines of one optimizer's updates, and how a step compares with them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwatch.plugin import Baseline
from opwatch_plugins.spike_check.divergence import Divergence
from opwatch_plugins.spike_check.outliers import SETTLED, Outliers, Scores, dominant
from opwatch_plugins.spike_check.shifts import Shifts
from opwatch_plugins.spike_check.signals import Signals, UpdateSize

_CALM = 5  # steps without a spike, which end the aftermath of one
_AFTERSHOCKS = 25  # steps after a spike in which the gradient norm alone makes no new one
_AFTERSHOCK_SIZE = 10  # times the limit, beyond the rise of all losses, for a sample among them
_ROUTINE = 40  # steps; a third spike within them is of a kind of step that keeps coming
_LAYERS_NAMED = 5
_SWINGS = 4  # times as far as other signals
_RESTART_SIZE = 100  # times the usual level or the run's start, which no restart explains
# Near its limit, a sample counts only if the gradient has risen with it. Unaided it needs this
# multiple of the limit, and each deviation of the norm, up to the most, adds a share of its excess.
_UNAIDED, _PER_DEVIATION, _MOST_DEVIATIONS = 1.3, 0.25, 6
_NEW_TAIL = 10  # times as far as other samples


@dataclass(eq=False)
class Assessment:
    """One step against the baselines as they were before it."""

    signals: Signals
    usual_loss: float | None
    usual_norm: float | None
    loss_limit: float
    norm_limit: float
    scores: Scores | None = None
    #: The places among the scores of the samples that stand far out, worst first.
    far: list[int] = field(default_factory=list)
    #: Of those that may turn out to, once more samples have been seen.
    doubtful: list[int] = field(default_factory=list)
    #: Of those near the limit, each with the gradient norm from which it is far out.
    borderline: dict[int, float] = field(default_factory=dict)
    #: Of all that are beyond the limit, which stay out of the baselines.
    beyond: list[int] = field(default_factory=list)
    #: A few samples from a tail that is heavy in this run hold most of the loss.
    is_tail: bool = False
    #: The other samples' losses are usual.
    rest_is_usual: bool = True
    #: It trains weights that no step at the usual level has.
    trains_others: bool = False

    @property
    def loss_spikes(self) -> bool:
        loss = self.signals.loss
        return loss is not None and self.loss_limit < loss < math.inf and not self.is_tail

    @property
    def norm_spikes(self) -> bool:
        norm = self.signals.grad_norm
        return norm is not None and self.norm_limit < norm < math.inf and not self.is_tail

    def weigh_borderline(self) -> None:
        """It reads the gradient norm. In a step that spikes, that says nothing of one sample."""
        if self.borderline and self.scores and not (self.loss_spikes or self.norm_spikes):
            far, norm = np.zeros(len(self.scores.losses), bool), self.signals.grad_norm or 0
            far[self.far] = True
            far[list(self.borderline)] = [norm > least for least in self.borderline.values()]
            self.far = _worst_first(self.scores, far)


class Track:
    def __init__(self, shifts: Shifts) -> None:
        self._shifts = shifts
        self.loss, self.norm = Baseline(), Baseline(least=8, start_share=1)
        self.outliers, self.divergence, self.update_size = Outliers(), Divergence(), UpdateSize()
        self.updates = 0
        #: Another optimizer has a loss of its own, as in a GAN.
        self.is_adversarial = False
        self.had_loss_at = -math.inf
        #: The level of the last climb that was told of with a reason why it may be healthy.
        self.excused_level: float | None = None
        self.last_rate: float | None = None
        self.last_update_rms: float | None = None
        self._sizes: dict[str, float] = {}  # of a usual step, in samples and in tokens
        self._layers: dict[int, float] = {}  # the usual norm of each parameter's gradient, by id
        #: The step, the loss and the samples' center of the spike that began the latest trouble.
        self._spike: tuple[int, float, float | None] | None = None
        self._last_spike = -_AFTERSHOCKS
        self._onsets = deque[int](maxlen=2)  # the steps at which the last spikes began
        #: The ids of the weights that steps at the usual level train.
        self._trained: set[int] = set()

    def limits(self, signals: Signals, tokens: int | None = None) -> Assessment:
        """It reads nothing from the GPU. A small batch, such as an epoch's last, is noisier."""
        ratios = [self._sizes.get("samples", 0) / max(signals.size, 1)]
        ratios += [self._sizes.get("tokens", 0) / tokens] if tokens else []
        noisier = math.sqrt(max(1, *ratios)) * (_SWINGS if self.is_adversarial else 1)
        loss, norm = self.loss, self.norm
        # The gradient of a likelihood or of a policy's loss has bursts in a healthy run.
        norm_limit = norm.limit(noisier * (_SWINGS if loss.is_signed else 1))
        found = Assessment(signals, loss.usual, norm.usual, loss.limit(noisier), norm_limit)
        found.trains_others = not self._trained.issuperset(_trained_by(signals))
        if self._trained and found.trains_others:  # another task, with a level of its own
            found.loss_limit = found.norm_limit = math.inf
        elif self._shifts.has_restarted(signals.step):
            found.loss_limit = max(found.loss_limit, _beyond_restart(loss))
            found.norm_limit = max(found.norm_limit, _beyond_restart(norm))
        return found

    def assess(self, signals: Signals) -> Assessment:
        """It reads the results of the forward passes, and not yet the gradient norm."""
        parts = [losses for _, losses in signals.samples]
        if not parts or len(parts) < len(signals.passes):
            return self.limits(signals)
        losses, counts = (np.concatenate([getattr(p, n) for p in parts]) for n in ("loss", "count"))
        found = self.limits(signals, int(counts.sum()))
        if not np.isfinite(losses).all():
            return found
        outliers = self.outliers
        weight = max(each.class_weight for each in parts)
        scores = found.scores = outliers.score(losses, counts, parts[0].is_categorical, weight)
        if scores is None:
            return found
        # Errors against new targets, such as a new rollout's returns, have a tail of their own.
        is_new = not scores.is_categorical and self._shifts.has_restarted(signals.step)
        excess = scores.excess / _NEW_TAIL if is_new else scores.excess
        far = excess > (limit := outliers.limit(scores))
        found.borderline = self._borderline(found, scores, limit)
        is_heavy = outliers.is_heavy(scores)
        if not far.any() and (is_heavy or found.loss_spikes):
            if is_heavy:
                found.is_tail = self._is_tail(found, scores)
            else:
                far = dominant(scores) & (scores.excess > 0)
        found.far = _worst_first(scores, far)
        if outliers.seen < SETTLED:  # From then on, caution adds nothing to the limit.
            found.doubtful = _worst_first(scores, ~far & (excess > outliers.limit(scores, False)))
        found.beyond = found.far + found.doubtful
        if far.any() and not far.all() and (center := outliers.center) is not None:
            rest = float(np.median(losses[~far]))
            found.rest_is_usual = is_heavy or rest - center < 0.5 * abs(center)
        return found

    def _borderline(self, found: Assessment, scores: Scores, limit: float) -> dict[int, float]:
        """Rare but healthy text lies there too, and seldom moves the gradient."""
        usual, noise = found.usual_norm, self.norm.noise
        if not (usual and noise and found.signals.total and self.outliers.knows_tail(scores)):
            return {}
        lowest = limit * _UNAIDED / (1 + _PER_DEVIATION * _MOST_DEVIATIONS)
        excess, norms = scores.excess, {}
        is_near = (excess > max(lowest, self.outliers.least(scores))) & (excess < _UNAIDED * limit)
        for at in np.flatnonzero(is_near).tolist():
            deviations = (_UNAIDED * limit / excess[at] - 1) / _PER_DEVIATION
            norms[at] = usual * math.exp(min(deviations * noise, 50))
        return norms

    def _is_tail(self, found: Assessment, scores: Scores) -> bool:
        """Whether the loss is high, and would not be without the worst eighth of the samples."""
        loss, sizes = found.signals.loss, np.sort(np.abs(scores.losses))
        if loss is None or found.usual_loss is None or loss < 1.5 * found.usual_loss:
            return False
        rest = sizes[: -max(len(sizes) // 8, 1)].sum() / max(sizes.sum(), 1e-300)
        margin = 1 if scores.class_weight > 1 else 2  # Class weights are known to make a tail.
        return bool(rest < 0.5 and loss * rest < found.loss_limit / margin)

    def is_aftermath(self, found: Assessment, spikes: bool) -> bool:
        """Whether a climb of the loss explains this step, or spikes whose updates were applied."""
        step = found.signals.step
        if self.divergence.is_under_way(step):
            return True
        is_routine = len(self._onsets) == 2 and step - self._onsets[0] <= _ROUTINE
        usual = found.usual_loss or -math.inf
        if not found.far and (is_routine or self.divergence.is_climbing(usual)):
            return True
        since = step - self._last_spike
        if self._spike is None or not 0 <= since <= _AFTERSHOCKS:
            return False
        _, loss, center = self._spike
        if found.far and found.scores is not None and center is not None:
            rise = (found.scores.center - center) / (abs(center) or 1e-300)
            # A small batch's center also rises by chance, which excuses no loss of any size.
            excused = _AFTERSHOCK_SIZE * (1 + rise) * self.outliers.limit(found.scores)
            return rise > 0.5 and bool(found.scores.excess[found.far[0]] < excused)
        if found.loss_spikes:
            return since <= 2 or (since <= _CALM and (found.signals.loss or 0) < loss / 2)
        return spikes

    def add(self, found: Assessment, spikes: bool, applied: bool) -> None:
        """The step `spikes` if it does on any rank."""
        signals, scores = found.signals, found.scores
        if spikes and applied:
            if self._spike is None or not self.is_aftermath(found, spikes):
                self._spike = signals.step, signals.loss or 0.0, self.outliers.center
            if signals.step - self._last_spike > 2 and not found.far:
                self._onsets.append(signals.step)
            self._last_spike = signals.step
        is_usual = (signals.loss or 0) <= 1.3 * abs(found.usual_loss or math.inf)
        if found.trains_others and (is_usual or not self._trained):
            self._trained.update(_trained_by(signals))
        if signals.loss is not None:
            self.had_loss_at = signals.step
            self.loss.add(signals.loss, found.loss_spikes)
        if signals.grad_norm:  # It is zero where no sample has an advantage over another.
            self.norm.add(signals.grad_norm, found.norm_spikes)
        if scores is not None and (found.far or not found.loss_spikes):
            far = np.zeros(len(scores.losses), bool)
            far[found.beyond] = True
            self.outliers.add(scores, far)
        tokens = sum(int(losses.count.sum()) for _, losses in signals.samples)
        for name, size in ("samples", signals.size), ("tokens", tokens):
            self._sizes[name] = 0.9 * self._sizes.get(name, size) + 0.1 * size
        if signals.reads_layers and not spikes:
            self._layers = {
                id(p): math.sqrt(norm * (self._layers.get(id(p)) or norm))
                for p, norm in _layer_norms(signals)
            }
        self.last_rate = signals.rate
        self.last_update_rms = signals.update_rms or self.last_update_rms

    def grown_most(self, signals: Signals) -> list[tuple[Any, float | None]]:
        """Parameters with their gradient's growth, of those that hold a fair part of the norm."""
        norms = _layer_norms(signals)
        large = [(p, norm) for p, norm in norms if norm > 0.05 * (signals.grad_norm or 0)]
        usual = self._layers
        large.sort(key=lambda each: -each[1] / (usual.get(id(each[0])) or 1))
        grown = [(p, norm / usual[id(p)] if usual.get(id(p)) else None) for p, norm in large]
        return [each for each in grown if (each[1] or math.inf) > 1.2][:_LAYERS_NAMED]

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "updates": self.updates,
            "sizes": dict(self._sizes),
            "spike": self._spike and list(self._spike),
            "last_spike": self._last_spike,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.updates, self._sizes = state["updates"], dict(state["sizes"])
        self._spike = tuple(state["spike"]) if state["spike"] else None
        self._last_spike = state["last_spike"]

    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("loss", "norm", "outliers", "divergence")}


def _beyond_restart(baseline: Baseline) -> float:
    return _RESTART_SIZE * max(abs(baseline.usual or 0), abs(median(baseline.first or [0])))


def _worst_first(scores: Scores, chosen: NDArray[np.bool_]) -> list[int]:
    return sorted(np.flatnonzero(chosen).tolist(), key=lambda at: -scores.losses[at])


def _trained_by(signals: Signals) -> Iterator[int]:
    return map(id, () if signals.norms is None else signals.norms.parameters)


def _layer_norms(signals: Signals) -> list[tuple[Any, float]]:
    """As they were before clipping, which scales them all alike."""
    if signals.norms is None or not signals.grad_norm:
        return []
    norms = signals.norms.wait()
    factor = signals.grad_norm / (math.hypot(*norms) or 1)
    return [(p, norm * factor) for p, norm in zip(signals.norms.parameters, norms, strict=True)]
