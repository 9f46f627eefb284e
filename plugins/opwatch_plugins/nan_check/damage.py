"""Watches the tensors in which a non-finite value does damage."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from opwatch.plugin import Alarm, Context, GradientNorms, Pass, Scanner, Step, Tally
from opwatch_plugins.nan_check.values import NEGINF

Role = Literal["loss", "output", "buffer", "param_grad", "param", "state"]
_MASK, _ANY = 1 << NEGINF, 0b111


class Guarded(NamedTuple):
    role: Role
    name: str | None
    tensor: Tensor
    of_pass: Pass | None = None

    @property
    def label(self) -> str:
        return self.role if self.name is None else f"{self.role}:{self.name}"


class Damage(NamedTuple):
    to: Guarded
    tally: Tally

    @property
    def is_lasting(self) -> bool:
        """Whether withholding the update would come too late."""
        return self.to.role in ("param", "state")


class DamageCheck:
    """Healthy steps only raise alarms on the device. `inspect` then says what is wrong."""

    def __init__(self, context: Context, watches_losses: bool) -> None:
        self.before_update, self.after_update = Alarm(), Alarm()
        #: The names of parameters and buffers that were ruined with a warning.
        self.given_up: set[str | None] = set()
        #: Since the last alarm, some damage has turned out to be deliberate, or reported already.
        self.explained = False
        self._context, self._watches_losses = context, watches_losses
        self._scanner = Scanner(context.slots)
        self._tolerated: dict[str, int] = {}  # by label, the kinds that it may hold
        self._any_tolerated = False

    def meet(self) -> None:
        """A buffer may start out with any value, and a parameter with -inf. Waits if any is new."""
        new = [g for g in (*self.buffers(), *self.parameters()) if g.label not in self._tolerated]
        new = [each for each in new if Scanner.readable(each.tensor) is not None]
        for each, tally in zip(new, self.count([each.tensor for each in new]), strict=True):
            kinds = 0 if tally is None else tally.kinds
            self._tolerated[each.label] = 0
            self.tolerate(each, kinds if each.role == "buffer" else kinds & _MASK)
            self.before_update.on_host |= bool(kinds & ~self._tolerated[each.label])

    def tolerate(self, guarded: Guarded, kinds: int) -> None:
        self._tolerated[guarded.label] = self._tolerated.get(guarded.label, 0) | kinds
        self._any_tolerated |= bool(kinds)

    def give_up(self, damage: Damage) -> None:
        self.tolerate(damage.to, _ANY)
        self.given_up.add(damage.to.name)

    def overlook(self, labels: Sequence[str]) -> None:
        """Let these hold anything from now on."""
        self._tolerated |= dict.fromkeys(labels, _ANY)
        self._any_tolerated = True

    def holds_reported_ruin(self) -> bool:
        """Whether weights that were given up are still bad, and so account for any damage."""
        ruined = [each.tensor for each in self.parameters() if each.name in self.given_up]
        return any(self.count(ruined))

    def clear(self) -> None:
        self.before_update.clear()
        self.after_update.clear()
        self.explained = False

    def watch_step(self, passes: Sequence[Pass], others: Sequence[Optimizer], first: bool) -> None:
        """All but the gradients of the update in hand, whose scan the core shares among plugins.

        `passes` are those since the step's last check. Without any, no buffer has changed.
        """
        scanner, alarm = self._scanner, self.before_update
        if self._watches_losses and (tensors := [each.tensor for each in losses(passes)]):
            scanner.watch(tensors, [0] * len(tensors), alarm)
        tensors = [g for p in self._weights(others) if (g := p.grad) is not None] if others else []
        allowed = [0] * len(tensors)
        if passes or first:
            buffers = self._context.named_buffers(written_parameters=True)
            tensors += buffers.values()
            names = buffers if self._any_tolerated else ()
            allowed += [self._tolerated.get(f"buffer:{n}", 0) for n in names] or [0] * len(buffers)
        if tensors:
            scanner.watch(tensors, allowed, alarm)

    def flag(self, norms: GradientNorms) -> Tensor | bool:
        """Whether an alarm is raised or a gradient is bad, without a wait if that can be had."""
        own, gradients = self.before_update.either(self.after_update), norms.any_nonfinite
        if isinstance(own, Tensor) and isinstance(gradients, Tensor):
            return own.maximum(gradients if gradients.device == own.device else gradients.to(own))
        return own is True or gradients is True or (gradients if own is False else own)

    def watch_update(self, optimizers: Sequence[Optimizer], thorough: bool) -> None:
        """Thorough includes frozen parameters and the optimizers' state."""
        if thorough or self._any_tolerated:
            guarded = [*self.parameters(), *(self.state() if thorough else ())]
            wanted = None if thorough else set(map(id, self._weights(optimizers)))
            guarded = [each for each in guarded if wanted is None or id(each.tensor) in wanted]
            tensors = [each.tensor for each in guarded]
            allowed = [self._tolerated.get(each.label, 0) for each in guarded]
        else:
            tensors = self._weights(optimizers)
            allowed = [0] * len(tensors)
        self._scanner.watch(tensors, allowed, self.after_update)

    def count(self, tensors: Sequence[Tensor], samples: int = 0) -> list[Tally | None]:
        return self._scanner.count(tensors, samples)

    def inspect(self, guarded: Sequence[Guarded], samples: int = 0) -> list[Damage]:
        """Waits for the GPU."""
        found = []
        tallies = self.count([each.tensor for each in guarded], samples)
        for each, tally in zip(guarded, tallies, strict=True):
            if tally is None or not tally.kinds & ~self._tolerated.get(each.label, 0):
                continue
            has_zeros = tally.among_zeros and sum(tally.counts) < each.tensor.numel()
            is_mask = each.role == "buffer" and has_zeros
            is_new = each.role == "param" and each.label not in self._tolerated
            if tally.kinds == _MASK and (is_mask or is_new):
                self.tolerate(each, _MASK)
            else:
                found.append(Damage(each, tally))
        return found

    def of_step(self, step: Step, optimizers: Sequence[Optimizer]) -> list[Guarded]:
        return [*losses(step.passes), *self.buffers(), *self.gradients(optimizers)]

    def lost_gradients(self, norms: GradientNorms) -> dict[str, float]:
        """By label, the norms that are not finite. The gradients themselves may be gone."""
        labels = {id(each.tensor): f"param_grad:{each.name}" for each in self.parameters()}
        pairs = zip(norms.parameters, norms.wait(), strict=True)
        return {labels[id(p)]: norm for p, norm in pairs if not math.isfinite(norm)}

    def buffers(self) -> list[Guarded]:
        return [
            Guarded("buffer", n, t)
            for n, t in self._context.named_buffers(written_parameters=True).items()
        ]

    def parameters(self) -> list[Guarded]:
        named = self._context.named_parameters()
        written = self._context.named_buffers(written_parameters=True)
        found = {id(p): Guarded("param", name, p) for name, p in named.items()}
        for number, optimizer in enumerate(self._context.optimizers):
            for at, p in enumerate(self._weights([optimizer])):
                if id(p) not in found:  # it belongs to no module
                    found[id(p)] = Guarded("param", f"optimizer{number}[{at}]", p)
        return [each for each in found.values() if written.get(each.name or "") is not each.tensor]

    def gradients(self, optimizers: Sequence[Optimizer]) -> list[Guarded]:
        wanted = set(map(id, self._weights(optimizers)))
        return [
            Guarded("param_grad", each.name, gradient)
            for each in self.parameters()
            if id(each.tensor) in wanted and (gradient := each.tensor.grad) is not None
        ]

    def state(self) -> list[Guarded]:
        names = {id(each.tensor): each.name for each in self.parameters()}
        return [
            Guarded("state", f"{names[id(parameter)]}.{key}", value)
            for optimizer in _with_inner(self._context.optimizers)
            for parameter, entries in optimizer.state.items()
            if id(parameter) in names
            for key, value in entries.items()
            if isinstance(value, Tensor)
        ]

    def _weights(self, optimizers: Sequence[Optimizer]) -> list[Tensor]:
        if not optimizers:
            return list(self._context.named_parameters().values())
        return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """A wrapper such as ZeroRedundancyOptimizer keeps its state in the optimizer inside it."""
    held = [each for outer in optimizers for each in vars(outer).values()]
    inner = [each for each in held if isinstance(each, Optimizer) and each not in optimizers]
    return list(dict.fromkeys([*optimizers, *inner]))


def losses(passes: Sequence[Pass], dropped: bool = False) -> Iterator[Guarded]:
    """What is not a scalar may hold masks, and is judged by its gradients."""
    for each in passes:
        if each.dropped == dropped:
            yield from (Guarded("loss", None, part, each) for part in each.scalar_losses)
