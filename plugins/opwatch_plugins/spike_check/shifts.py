"""Notices what a loop does that moves the level of a healthy loss."""

from __future__ import annotations

import math
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.plugin import Batch, Context, ModelCall, tensor_version, tensors_in
from opwatch_plugins.spike_check.signals import Signals

_SETTLING = 20  # steps after a restart, until the usual level is the new one
_RESTED = 3  # steps; what happens more often, such as clamping weights, is a part of every level
_RESTARTS = 32  # that are remembered
_LOOK = 8  # updates whose model calls are looked at, at ever longer intervals
_EPISODE = 4  # model calls in a pass; fewer are parts of one model
_COMPARED = 256  # elements of a weight


class Shifts:
    """All optimizers share it.

    The target *moves* if a model that takes part in training follows the trained one, or if the
    model acts to get its data. The level *restarts* when, after a rest, the loop writes the trained
    or the following weights, or acts again.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._updates = self._rows = self._actions = 0
        self._possible_actions = 0  # since the last update
        self._dataset: weakref.ref[object] | None = None  # the one that was last looked at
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
            self._possible_actions += 1

    def before_update(self, signals: Signals) -> None:
        self._updates += 1
        if signals.passes:
            last = signals.passes[-1]
            self._rows = last.size or 1
            if self._possible_actions or self._updates == 1:
                self._count_actions(last.batch)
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

    def close(self) -> None:
        """Once the monitor has left, FSDP2 cannot move a weight that has a weak reference."""
        self._trained, self._untrained = None, []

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

    def _count_actions(self, batch: Batch | None) -> None:
        """A model that goes on training on the same data set was only being sampled."""
        calls, self._possible_actions = self._possible_actions, 0
        dataset = drawn[0] if batch is not None and (drawn := batch.drawn) else None
        before, self._dataset = None if self._dataset is None else self._dataset(), None
        with suppress(TypeError):  # None and lists take no weak reference.
            self._dataset = weakref.ref(dataset)
        if calls and (dataset is None or dataset is not before):
            self._actions += calls
            self._note("acted")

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


def _is_plain(weight: Tensor) -> bool:
    is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
    is_dense = is_dense and weight.is_floating_point() and weight.is_contiguous()
    # FSDP2 frees the memory of a weight that it has gathered.
    return is_dense and not weight.is_meta and weight.untyped_storage().nbytes() > 0


def _first_values(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:_COMPARED]


def _differs(weight: Tensor, first: Tensor) -> bool:
    """A weight that has since been cast or offloaded is not known to."""
    if not _is_plain(weight) or (weight.dtype, weight.device) != (first.dtype, first.device):
        return False
    return not torch.equal(_first_values(weight), first)
