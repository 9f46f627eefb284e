"""The run's optimizers, and which of them a step waits for."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from torch import Tensor
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.discovery.models import Models
from opwatch.engines.engine import Engine
from opwatch.engines.optimizer import ShardedOptimizer
from opwatch.tensors.graph import leaves_of

# Their wrappers count steps and drive GradScaler, so they must run whole in a skipped step too.
_FRAMEWORKS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


# The optimizers whose groups an engine has filled with its own buffers.
_engines: weakref.WeakKeyDictionary[Optimizer, Engine] = weakref.WeakKeyDictionary()


def groups_of(optimizer: Optimizer) -> list[list[Tensor]]:
    """The script's parameters that it trains."""
    engine = _engines.get(optimizer) if _engines else None
    groups = None if engine is None else engine.stands_for(id(optimizer))
    return groups or [group["params"] for group in getattr(optimizer, "param_groups", ())]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(groups_of(optimizer)))


def unwrapped(optimizer: Optimizer) -> list[Optimizer]:
    """Itself, or those inside it if it only passes steps on, as Accelerate's and Opacus' do."""
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return unwrapped(inner)
    if _torch.has_step_wrapper(type(optimizer)):
        return [optimizer]
    values = vars(optimizer).values()
    held = [item for each in values for item in (each if type(each) in (list, tuple) else [each])]
    inside = [found for each in held if isinstance(each, Optimizer) for found in unwrapped(each)]
    return list(dict.fromkeys(inside))


def find_wrappers() -> list[Optimizer]:
    """The live optimizers, such as Lookahead, that only pass a step on and so run no hooks."""
    kinds = {
        kind
        for kind in set(_subclasses(Optimizer)) - {ShardedOptimizer}
        if not _torch.has_step_wrapper(kind) and kind.__module__.split(".")[0] not in _FRAMEWORKS
    }
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


class Optimizers:
    """Holds them weakly. With none given, one counts once it is used or holds a watched weight."""

    def __init__(self, given: Sequence[Optimizer], models: Models) -> None:
        self.given = [inner for optimizer in given for inner in unwrapped(optimizer)]
        #: How many have been found, even if they have been garbage-collected since.
        self.count = 0
        self._models = models
        self._candidates: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._found: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._shown: weakref.WeakKeyDictionary[Optimizer, Optimizer] = weakref.WeakKeyDictionary()
        self._checked_generation = -1
        for optimizer in self.given:
            self._adopt(optimizer)

    def note(self, optimizer: Optimizer) -> None:
        """`optimizer` exists."""
        if not self.given and _torch.has_step_wrapper(type(optimizer)):
            self._candidates[optimizer] = None
            self._checked_generation = -1

    def note_engines(self, optimizer: Optimizer, engine: Engine) -> None:
        """`optimizer` steps the buffers of `engine`."""
        _engines[optimizer] = engine
        if optimizer in self._found:
            self.find_owners(optimizer)
        else:
            self.note(optimizer)

    def shown(self, optimizer: Optimizer) -> Optimizer:
        """What plugins see of it."""
        shards = self._models.shards
        if shards and optimizer not in self._shown:
            if not any(map(shards.holds, parameters_of(optimizer))):
                return optimizer
            self._shown[optimizer] = ShardedOptimizer(optimizer, shards, groups_of)
        return self._shown.get(optimizer, optimizer)

    def use(self, optimizer: Optimizer) -> bool:
        """`optimizer` is being used. Say whether it is one of the run's."""
        if optimizer not in self._found:
            if not _torch.has_step_wrapper(type(optimizer)):
                return any([self.use(inner) for inner in unwrapped(optimizer)])  # noqa: C419
            if self.given and not _covers(self.given, optimizer):
                return False
            self._adopt(optimizer)
        return True

    def adopt_trainers_of(self, roots: Sequence[Tensor]) -> None:
        """For a loss whose model was not seen to be called, as from inside compiled code."""
        if self._candidates:
            reached = set(map(id, leaves_of(roots)))
            for optimizer in list(self._candidates):
                if any(id(p) in reached for p in parameters_of(optimizer)):
                    self._adopt(optimizer)

    def found(self) -> list[Optimizer]:
        if self._candidates and self._checked_generation != self._models.generation:
            watched = {id(p) for p in self._models.parameters().values()}
            for optimizer in list(self._candidates):
                if any(id(p) in watched for p in parameters_of(optimizer)):
                    self._adopt(optimizer)
            self._checked_generation = self._models.generation
        return list(self._found)

    def all(self) -> list[Optimizer]:
        """Those found; before any model is known, those that might be."""
        return self.found() or ([] if self._models.in_use else list(self._candidates))

    def parameters(self) -> list[Tensor]:
        return [p for optimizer in self.found() for p in parameters_of(optimizer)]

    def outstanding(self, updated: list[Optimizer]) -> list[Optimizer]:
        """Those that may still step after the `updated` ones.

        One whose weights have all been updated wraps another, or has been replaced by it. One that
        has never been used may be for a model that has not been called yet.
        """
        unused = [] if self._models.given else list(filter(_is_unused, self._candidates))
        known = (*self.found(), *unused)
        done = set(updated)
        return [each for each in known if not (each in done or _covers(updated, each))]

    def may_gain_one(self) -> bool:
        """Whether some weights have gradients, and no optimizer yet."""
        if self.given:
            return False
        held = set(map(id, self.parameters()))
        weights = self._models.parameters().values()
        return any(p.grad is not None and id(p) not in held for p in weights)

    def find_owners(self, optimizer: Optimizer) -> None:
        self._models.adopt_owners(parameters_of(optimizer))

    def _adopt(self, optimizer: Optimizer) -> None:
        self.count += 1
        self._candidates.pop(optimizer, None)
        self._found[optimizer] = None
        self.find_owners(optimizer)


def _is_unused(optimizer: Optimizer) -> bool:
    return not getattr(optimizer, "state", None) and all(
        p.grad is None for p in parameters_of(optimizer)
    )


def _covers(optimizers: Iterable[Optimizer], other: Optimizer) -> bool:
    held = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
    return all(id(p) in held for p in parameters_of(other))


def _subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
