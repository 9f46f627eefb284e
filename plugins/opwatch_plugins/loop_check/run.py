"""What the checks share: when to look closely, the run's weights, and results that come later."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import ClassVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from opwatch.plugin import Context, ReadoutQueue
from opwatch_plugins.loop_check.config import Kind
from opwatch_plugins.loop_check.probes import Copies
from opwatch_plugins.loop_check.reporter import Reporter, owner_of

_FIRST_LOOKS, _LOOK_EVERY = 4, 256
_COMPARE_EVERY = 16  # steps between comparisons of what is trained
_MAX_RESTARTS = 16  # some loops freeze and unfreeze at every step

Arrival = Callable[[list[Tensor]], None]


def is_look(count: int) -> bool:
    """The first few, then each power of two, and then at a fixed distance."""
    return count < _FIRST_LOOKS or count & (count - 1) == 0 or count % _LOOK_EVERY == 0


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def is_learning(optimizer: Optimizer) -> bool:
    """Whether some rate is above zero. One that only the GPU or the optimizer knows counts."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return any(not isinstance(rate, int | float) or rate > 0 for rate in rates)


class Weights:
    """The models' and the optimizers' parameters at one moment."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.named = {n: p for n, p in context.named_parameters().items() if not is_lazy(p)}
        self.names = {id(p): name for name, p in self.named.items()}
        self.held = {id(p): p for each in context.optimizers for p in parameters_of(each)}

    def of(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Those that it trains and a model names."""
        own = (p for p in parameters_of(optimizer) if p.requires_grad)
        return {self.names[id(p)]: p for p in own if id(p) in self.names}

    @cached_property
    def modules(self) -> dict[int, tuple[str, nn.Module]]:
        """By id, each module with its path."""
        return {id(module): (path, module) for path, module in self._context.named_modules()}

    def lineage(self, parameter: Tensor | nn.Module) -> list[nn.Module]:
        """The module that owns it, and those around that one, up to its model."""
        found: list[nn.Module] = []
        inner: object = parameter
        if id(parameter) not in self._parents and id(parameter) in self.names:  # an engine's shard
            path = owner_of(self.names[id(parameter)])
            found = [module for own, module in self.modules.values() if own == path][:1]
            inner = next(iter(found), None)
        while (outer := self._parents.get(id(inner))) is not None and outer not in found:
            found.append(inner := outer)
        return found

    @cached_property
    def _parents(self) -> dict[int, nn.Module]:
        modules = [module for model in self._context.models for module in model.modules()]
        return {
            id(part): module
            for module in reversed(modules)
            for part in (*module.children(), *module.parameters(recurse=False))
        }


class Run:
    def __init__(self, context: Context, reporter: Reporter) -> None:
        self.context, self.reporter = context, reporter
        #: The steps that have ended, and the updates that were applied, under this monitor.
        self.steps = self.updates = 0
        #: The steps since the looks began, or began anew.
        self.age = 0
        #: Whether the step in progress is one of the few that get a close look.
        self.looking = True
        #: The names of parameters that were frozen at some time.
        self.once_frozen: set[str] = set()
        #: The names of those in a loss's graph, each with whether it was outside compiled code.
        self.reached: dict[str, bool] = {}
        #: The ids of an optimizer's tensors in such a graph that no model names.
        self.reached_unnamed: set[int] = set()
        #: The ids of tensors that lack a gradient for a reason that has been reported.
        self.explained: set[int] = set()
        self.arriving = ReadoutQueue[tuple["Check", Arrival, Copies]]()
        #: The checks that would like to see the ops of a step.
        self.wanting_ops: set[Check] = set()
        self._updates_of = weakref.WeakKeyDictionary[Optimizer, int]()
        self._weights: Weights | None = None
        self._restarts = 0
        self._trained: object = None

    @property
    def weights(self) -> Weights:
        """Listed at most once a step, so that no discarded model is kept alive."""
        self._weights = self._weights or Weights(self.context)
        return self._weights

    def updates_of(self, optimizer: Optimizer) -> int:
        return self._updates_of.get(optimizer, 0)

    def looks_at(self, optimizer: Optimizer) -> bool:
        """An optimizer may sit out the steps that get a look, so its own first updates do too."""
        is_new = self.updates_of(optimizer) < _FIRST_LOOKS and self.steps < _LOOK_EVERY
        return self.looking or is_new

    def forget_weights(self) -> None:
        self._weights = None

    def count_update(self, optimizer: Optimizer) -> None:
        self.updates += 1
        self._updates_of[optimizer] = self.updates_of(optimizer) + 1

    def count_step(self) -> None:
        """When what is trained has changed, the looks begin anew."""
        if self.steps % _COMPARE_EVERY == 0 and self._restarts < _MAX_RESTARTS:
            named = self.context.named_parameters()
            self.once_frozen.update(name for name, p in named.items() if not p.requires_grad)
            trained = (
                [id(p) for p in named.values() if p.requires_grad],
                [(id(each), len(each.param_groups)) for each in self.context.optimizers],
            )
            if self.steps and trained != self._trained:
                self.age, self._restarts = -1, self._restarts + 1
            self._trained = trained
        self.steps += 1
        self.age += 1
        self.looking, self._weights = is_look(self.age), None


class Check:
    """Looks for some `kinds` of problem. Its methods that are named like hooks are called so.

    When the monitor leaves it gets `before_finish()`, then all results that are on their way, and
    then `finish()`. `read_graph(graph, nodes)` shows it the few graphs that are read. One that has
    joined `run.wanting_ops` may get `on_op(op)` for one step, and then `ops_over()`.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ()

    def __init__(self, run: Run) -> None:
        self.run, self.context, self.report = run, run.context, run.reporter.report

    def is_resting(self) -> bool:
        """Whether it can do without its hooks until the next look. At a look, each gets them."""
        return False

    def read_later(self, tensors: Iterable[Tensor], arrival: Arrival) -> None:
        """`arrival` gets the tensors' present values, as vectors, once they are on the host."""
        copies = Copies(tensors)
        self.run.arriving.put((self, arrival, copies), copies)
