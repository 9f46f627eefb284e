"""The baselines of one optimizer's updates, what moves them, and how a step compares with them."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import Baseline, Context, ModelCall, tensor_version, tensors_in
from opwatch_plugins.spike_check.divergence import Divergence
from opwatch_plugins.spike_check.outliers import Outliers, Scores, dominant
from opwatch_plugins.spike_check.signals import Signals, UpdateSize

_CALM = 5  # steps without a spike, which end the aftermath of one
_AFTERSHOCKS = 25  # steps after a spike in which the gradient norm alone makes no new one
_AFTERSHOCK_SIZE = 10  # times the limit, beyond the rise of all losses, for a sample among them
_ROUTINE = 40  # steps; a third spike within them is of a kind of step that keeps coming
_LAYERS_NAMED = 5
_SWINGS = 4  # times as far as other signals
_SETTLING = 20  # steps after a restart, until the usual level is the new one
_RESTART_SIZE = 100  # times the usual level or the run's start, which no restart explains
_NEW_TAIL = 10  # times as far as other samples
_RESTED = 3  # steps; what happens more often, such as clamping weights, is a part of every level
_RESTARTS = 32  # that are remembered
_LOOK = 8  # updates whose model calls are looked at, at ever longer intervals
_EPISODE = 4  # model calls in a pass; fewer are parts of one model
_COMPARED = 256  # elements of a weight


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


class Shifts:
    """What the loop does that moves the level of a healthy loss. All optimizers share it.

    The target *moves* if a model that takes part in training follows the trained one, or if the
    model acts to get its data. The level *restarts* when, after a rest, the loop writes the trained
    or the following weights, or acts again.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._updates = self._rows = self._actions = 0
        self._calls, self._fewest_calls = 0.0, math.inf  # of models in a pass, smoothed
        self._restarts = deque[int](maxlen=_RESTARTS)
        self._happened_at: dict[str, int] = {}
        #: A trained weight, and its version after the last update.
        self._trained: tuple[weakref.ref[Tensor], int] | None = None
        #: The updates before which each model was called. They are noted only before a look.
        self._called = weakref.WeakKeyDictionary[nn.Module, set[int]]()
        self._next_look = _LOOK
        #: Weights that take part in training and that nothing trains, each with its first values.
        self._untrained: list[tuple[weakref.ref[Tensor], Tensor]] = []
        self._untrained_version = 0

    def before_forward(self, call: ModelCall) -> None:
        if self._updates >= self._next_look - _LOOK:
            self._called.setdefault(call.module, set()).add(self._updates)
        if torch.is_grad_enabled() or self._context.batch is not None:
            return
        # An agent gets a few observations, where validation gets a batch and generation tokens.
        given = next((tensor for _, tensor in tensors_in(call.arguments)), None)
        if given is None or given.dtype == torch.long or given.is_nested:
            return
        if 4 * (given.shape[0] if given.dim() > 1 else 1) <= self._rows:
            self._actions += 1
            self._note("acted")

    def before_update(self, signals: Signals) -> None:
        self._updates += 1
        if signals.passes:
            last = signals.passes[-1]
            self._rows = last.size or 1
            if last.call_count != self._calls:
                self._calls += (last.call_count - self._calls) / min(self._updates, _LOOK)
                self._fewest_calls = min(self._fewest_calls, self._calls)
        if self._trained is not None:
            (reference, version), self._trained = self._trained, None
            if (weight := reference()) is not None and tensor_version(weight) != version:
                self._note("trained")
        if self._untrained and (version := self._version()) != self._untrained_version:
            self._untrained_version = version
            self._note("untrained")
        if self._updates == self._next_look:
            self._look()

    def after_update(self, optimizer: Optimizer) -> None:
        if (groups := optimizer.param_groups) and (weights := groups[0]["params"]):
            self._trained = weakref.ref(weights[0]), tensor_version(weights[0])

    def has_restarted(self, step: int, later: int = 0) -> bool:
        """Shortly before `step`, or up to so many steps `later`."""
        for at in reversed(self._restarts):
            if at <= step + later:
                return step - at < _SETTLING
        return False

    def reason_for(self, turned_at: int) -> str | None:
        """Why a healthy loss may have climbed from this step on. It waits for the GPU."""
        if self._actions >= self._updates / 2:
            return "The model acts to get its data, so the loss can rise as the model gets better"
        if self._calls > 2 * max(self._fewest_calls, _EPISODE):
            return (
                f"A pass now makes about {self._calls:.0f} model calls where it made "
                f"{self._fewest_calls:.0f}, and a loss can rise as episodes get longer"
            )
        weights = ((reference(), first) for reference, first in self._untrained)
        if any(w is not None and w.grad is None and _differs(w, first) for w, first in weights):
            return (
                "A model that no optimizer trains takes part and keeps changing, as a target "
                "network or a teacher does, so the loss can rise as the model gets better"
            )
        if self.has_restarted(turned_at, later=_SETTLING):
            return "Around then the loop set weights or let the model act, as for a new task"
        return None

    def _note(self, what: str) -> None:
        step = self._context.step
        # The first time counts from the run's first update.
        if step - self._happened_at.get(what, step - self._updates) > _RESTED:
            self._restarts.append(step)
        self._happened_at[what] = step

    def _version(self) -> int:
        weights = (reference() for reference, _ in self._untrained)
        return sum(tensor_version(each) for each in weights if each is not None)

    def _look(self) -> None:
        """A model that is only validated is called between two updates, and not before several."""
        models = [model for model, updates in self._called.items() if len(updates) > 1]
        self._called.clear()
        self._next_look *= 4
        groups = (group for each in self._context.optimizers for group in each.param_groups)
        held = {id(p) for group in groups for p in group["params"]}
        weights = [list(model.parameters()) for model in models]
        # An optimizer that holds none of them has copies or shards, through which it trains them.
        if self._context.engine or not any(id(p) in held for each in weights for p in each):
            return
        known = {id(reference()): first for reference, first in self._untrained}
        self._untrained = []
        for each in weights:
            others = [p for p in each if id(p) not in held and _is_plain(p) and p.grad is None]
            for p in others[:1] + others[1:][-1:]:
                first = known[id(p)] if id(p) in known else _first_values(p).clone()
                self._untrained.append((weakref.ref(p), first))
        self._untrained_version = self._version()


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
        far = excess > outliers.limit(scores)
        is_heavy = outliers.is_heavy(scores)
        if not far.any() and (is_heavy or found.loss_spikes):
            if is_heavy:
                found.is_tail = self._is_tail(found, scores)
            else:
                far = dominant(scores) & (scores.excess > 0)
        found.far = _worst_first(scores, far)
        found.doubtful = _worst_first(scores, ~far & (excess > outliers.limit(scores, False)))
        if far.any() and not far.all() and (center := outliers.center) is not None:
            rest = float(np.median(losses[~far]))
            found.rest_is_usual = is_heavy or rest - center < 0.5 * abs(center)
        return found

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
            far[found.far + found.doubtful] = True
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


def _is_plain(weight: Tensor) -> bool:
    is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
    return is_dense and weight.is_floating_point() and not weight.is_meta and weight.is_contiguous()


def _first_values(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:_COMPARED]


def _differs(weight: Tensor, first: Tensor) -> bool:
    """A weight that has since been cast or offloaded is not known to."""
    if not _is_plain(weight) or (weight.dtype, weight.device) != (first.dtype, first.device):
        return False
    return not torch.equal(_first_values(weight), first)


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
