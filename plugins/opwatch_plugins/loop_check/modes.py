"""Dropout and batch norm in the wrong mode."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from opwatch.plugin import Batch, LossGraph, ModelCall, Step, tensors_in
from opwatch_plugins.loop_check.rows import row_hashes
from opwatch_plugins.loop_check.run import Check, Run, parameters_of

_QUIET_UPDATES = 4  # before and after an evaluation; calls that come more often serve training
_HASHED_CALLS = 512
_DROPS = re.compile("Dropout|DropPath|StochasticDepth")
_TRAINING = attrgetter("training")


@dataclass
class _Burst:
    """Calls in train mode and without gradients, with no update between them."""

    step: int
    source: str | None
    paths: list[str]
    is_customary: bool
    #: The hashes of its inputs' rows, for each call, and those of the training that follows.
    rows: list[Tensor] = field(default_factory=list)
    trained_rows: list[Tensor] = field(default_factory=list)
    calls: int = 0


@dataclass
class _Model:
    """What is known of a module that the loop calls. Lists of modes follow `layers`."""

    #: Those that depend on their mode. The model itself is not among them, to let it be freed.
    layers: list[nn.Module]
    parameters: set[int]
    updates: int = 0
    #: The modes that it has been training in, and how many calls an update has then had.
    trained_in: list[bool] | None = None
    usual_calls: int = 0
    calls: int = 0
    #: It has been evaluated in eval mode, and has not trained in train mode since.
    was_evaluated: bool = False
    #: The modes of all calls with gradients since the last update, joined, and the first's place.
    pending: list[bool] | None = None
    pending_root: bool = False
    place: tuple[int, str | None] | None = None
    wrong_updates: int = 0
    burst: _Burst | None = None
    burst_at: int | None = None  # `updates` at the last one
    serves_training: bool = False
    is_reported: bool = False
    #: If it depends on its mode itself, the module whose `forward()` the loop must have called.
    owner: weakref.ref[nn.Module] | None = None


class Modes(Check):
    kinds = ("training_in_eval_mode", "evaluating_in_train_mode")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._models = WeakIdKeyDictionary()
        self._active: list[_Model] = []  # those with layers that depend on their mode
        self._held = weakref.WeakKeyDictionary[Optimizer, set[int]]()
        self._in_training_batch = False

    def on_batch(self, batch: Batch) -> None:
        self._in_training_batch = batch.training is True

    def before_backward(self, graph: LossGraph) -> None:
        self._in_training_batch = False

    def before_forward(self, call: ModelCall) -> None:
        module = call.module
        if (model := self._models.get(module)) is None:
            model = self._register(module)
        owner = None if model.owner is None else model.owner()
        if owner is not None:
            module, model = owner, self._models.get(owner) or self._register(owner)
        batch = self.context.batch
        with_gradients = torch.is_grad_enabled() and (batch is None or batch.training is not False)
        if not (with_gradients or module.training):
            for each in self._active:
                if not each.parameters.isdisjoint(model.parameters):
                    # A burst that came before has renewed the running statistics for this.
                    each.was_evaluated |= each.trained_in is not None or not each.calls
                    each.burst = None
            return
        if not model.layers:
            return
        if with_gradients:
            # Asking each layer is the greatest cost of a step, so it needs a reason.
            modes = model.trained_in
            if modes is None or model.was_evaluated or self.run.looking or not module.training:
                modes = list(map(_TRAINING, model.layers))
            self._note_training(model, module, modes, call)
        elif owner is not None:
            return  # a layer's input does not show what the call is for
        elif model.updates and not model.serves_training and any(map(_TRAINING, model.layers)):
            self._note_burst(model, list(map(_TRAINING, model.layers)), call)

    def _register(self, module: nn.Module) -> _Model:
        layers = [each for each in module.modules() if each is not module and _has_modes(each)]
        model = self._models[module] = _Model(layers, set(map(id, module.parameters())))
        if self.context.engine:  # its optimizer holds shards in their place
            model.parameters = set(self.run.weights.names)
        if _has_modes(module) and (around := self.run.weights.lineage(module)):
            model.owner = weakref.ref(around[0])
        if layers:
            self._active.append(model)
            weakref.finalize(module, _forget, self._active, model).atexit = False
        return model

    def _note_training(
        self, model: _Model, module: nn.Module, modes: list[bool], call: ModelCall
    ) -> None:
        model.calls += 1
        if model.pending is None:
            model.pending, model.pending_root, model.calls = modes, module.training, 1
            if not model.wrong_updates and (modes != model.trained_in and not model.is_reported):
                model.place = self.context.step, self.context.source()
        elif modes != model.pending:
            model.pending = [one or other for one, other in zip(modes, model.pending, strict=True)]
            model.pending_root |= module.training
        if model.burst is not None and len(model.burst.trained_rows) < _HASHED_CALLS:
            model.burst.trained_rows += _input_rows(call)

    def _note_burst(self, model: _Model, modes: list[bool], call: ModelCall) -> None:
        is_new = model.burst_at != model.updates
        is_frequent = model.burst_at is not None and model.updates - model.burst_at < _QUIET_UPDATES
        is_inside_step = model.pending is not None or self._in_training_batch
        if (batch := self.context.batch) is not None and batch.training is False:
            is_new, is_frequent = model.burst is None, False  # the loop says that it evaluates
        if (is_new and is_frequent) or (is_inside_step and self.context.training):
            model.serves_training, model.burst = True, None
            return
        if is_new:
            model.burst_at = model.updates
            model.burst = self._new_burst(model, modes)
        if model.burst is not None:
            model.burst.calls += 1
            if len(model.burst.rows) < _HASHED_CALLS:
                model.burst.rows += _input_rows(call)

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._active:
            return
        if self.run.looking or (held := self._held.get(optimizer)) is None:
            held = {id(p) for p in parameters_of(optimizer) if p.requires_grad}
            self._held[optimizer] = held
        for model in list(self._active):
            if not model.parameters.isdisjoint(held):
                model.updates += 1
                if model.pending is not None and model.layers:
                    self._judge_training(model, model.pending, held)
                if model.burst and model.updates - (model.burst_at or 0) >= _QUIET_UPDATES:
                    self._close_burst(model)
            model.pending = None

    def on_step_end(self, step: Step) -> None:
        """Layers and parameters may have been replaced."""
        for module, model in list(self._models.items()) if self.run.looking else ():
            if self.run.steps >= _QUIET_UPDATES and model.burst is None and not model.wrong_updates:
                layers = [e for e in module.modules() if e is not module and _has_modes(e)]
                if list(map(id, layers)) != list(map(id, model.layers)):
                    del self._models[module]
                    _forget(self._active, model)

    def finish(self) -> None:
        for model in list(self._active):
            if model.updates >= _QUIET_UPDATES:
                self._close_burst(model)

    def _judge_training(self, model: _Model, modes: list[bool], held: set[int]) -> None:
        before = model.trained_in
        if modes == before or model.is_reported:
            model.wrong_updates, model.usual_calls, model.was_evaluated = 0, model.calls, False
            return
        model.was_evaluated |= model.calls > model.usual_calls > 0  # with gradients left on
        # Policies are often kept in eval mode throughout, but seldom have running statistics.
        could_train = before is not None or any(map(_has_statistics, model.layers))
        was_left = could_train and model.was_evaluated and not model.pending_root
        if was_left or not (model.pending_root or any(modes)):
            model.wrong_updates += 1
        else:  # the loop has called train(), and then chosen the modes of some layers
            model.trained_in, model.wrong_updates = modes, 0
        if model.wrong_updates < 3:
            return
        had = before or [True] * len(modes)
        layers = [e for e, now, then in zip(model.layers, modes, had, strict=True) if then > now]
        layers = [each for each in layers if self._is_trained(each, held)]
        model.trained_in, model.wrong_updates = modes, 0
        if not layers or model.place is None:
            return
        model.is_reported = was_left
        self._report_training(layers, was_left, *model.place)

    def _is_trained(self, layer: nn.Module, held: set[int]) -> bool:
        """A layer without parameters counts if the nearest module with some is trained."""
        if self.context.engine:
            return True
        modules = self.run.weights.modules
        path = modules.get(id(layer), (None,))[0]
        around = [m for p, m in modules.values() if f"{path}.".startswith(f"{p}." if p else "")]
        for module in reversed([m for m in around if any(layer is e for e in m.modules())]):
            if own := list(module.parameters()):
                return any(id(p) in held for p in own)
        return False

    def _report_training(
        self, layers: list[nn.Module], was_left: bool, step: int, source: str | None
    ) -> None:
        if not (paths := self._paths(layers)):
            return
        since = "has been in eval mode since an evaluation" if was_left else "trains in eval mode"
        self.report(
            "training_in_eval_mode",
            f"the model {since}, so dropout is off and running statistics stand still in "
            f"{_listed(paths)}",
            "Call model.train() before training, and again after each evaluation.",
            cause=paths[0],
            meant=not was_left,
            step=step,
            module=paths[0],
            source=source,
            evidence={"modules": paths[:32]},
        )

    def _new_burst(self, model: _Model, modes: list[bool]) -> _Burst:
        layers = list(compress(model.layers, modes))
        # A generator's samples are drawn in train mode by custom, and a cumulative average of
        # statistics is how they are computed anew.
        has_rival = any(model.parameters.isdisjoint(each) for each in self._held.values() if each)
        is_customary = has_rival or any(getattr(each, "momentum", 0) is None for each in layers)
        return _Burst(self.context.step, self.context.source(), self._paths(layers), is_customary)

    def _close_burst(self, model: _Model) -> None:
        burst, model.burst = model.burst, None
        if burst is not None:
            rows = [*burst.rows, *burst.trained_rows]
            self.read_later(rows, partial(self._judge_burst, model, burst))

    def _judge_burst(self, model: _Model, burst: _Burst, read: list[Tensor]) -> None:
        paths = burst.paths
        calls = [tuple(each.tolist()) for each in read[: len(burst.rows)]]
        trained = {row for each in read[len(burst.rows) :] for row in each.tolist()}
        rows = {row for call in calls for row in call}
        model.serves_training = True  # one report is enough
        # Rollouts and pseudo-labels are trained on, and Monte Carlo dropout repeats its input.
        is_trained_on = bool(rows) and len(rows & trained) > min(len(rows), len(trained)) / 2
        if is_trained_on or len(set(calls)) <= len(calls) / 2 > 0 or not paths:
            return
        self.report(
            "evaluating_in_train_mode",
            f"the model is evaluated in train mode, so dropout is on or running statistics take in "
            f"that data, in {_listed(paths)}",
            "Call model.eval() before evaluating, and model.train() afterwards.",
            cause=paths[0],
            meant=burst.is_customary,
            step=burst.step,
            module=paths[0],
            source=burst.source,
            evidence={"modules": paths[:32], "calls": burst.calls},
        )

    def _paths(self, layers: list[nn.Module]) -> list[str]:
        """Those with running statistics first, since their harm lasts."""
        modules = self.run.weights.modules
        ordered = sorted(layers, key=lambda each: not _has_statistics(each))
        return [modules[id(each)][0] for each in ordered if id(each) in modules]


def _forget(active: list[_Model], model: _Model) -> None:
    """A last evaluation is judged when the monitor leaves, which is after the script's end."""
    model.layers = []
    active[:] = [each for each in active if each is not model or model.burst is not None]


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False) is True


def _has_modes(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    if _DROPS.search(type(module).__name__):
        rate = getattr(module, "p", getattr(module, "drop_prob", None))
        return isinstance(rate, float) and rate > 0
    return _has_statistics(module)


def _input_rows(call: ModelCall) -> list[Tensor]:
    first = next((each for _, each in tensors_in(call.arguments) if each.dim()), None)
    if first is None:
        return []
    rows = row_hashes([first[None] if first.dim() == 1 and first.is_floating_point() else first])
    return [] if rows is None else [rows]


def _listed(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" * (len(paths) > 3))
