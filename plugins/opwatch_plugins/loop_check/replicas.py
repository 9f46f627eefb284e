"""Data-parallel ranks that hold different weights."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opwatch.plugin import LossGraph, Step
from opwatch_plugins.loop_check.handles import Handle, handle_on
from opwatch_plugins.loop_check.probes import checksum_of, sample_of
from opwatch_plugins.loop_check.ranks import Exchange, peers_of
from opwatch_plugins.loop_check.reporter import NAMES
from opwatch_plugins.loop_check.run import Check, Run, is_look

_PATIENCE, _LEAST = 24, 4  # steps for which ranks must differ: during the run, and at its end
_MAX_TRAIL = 256


@dataclass
class _Gap:
    #: The last step at whose start the ranks agreed, and the first and latest when they did not.
    agreed: int | None
    first: int
    latest: int
    names: list[str]
    odd_ranks: list[int]
    same_gradients: bool


class Replicas(Check):
    """Compares a checksum of each weight now and then, and a few values of one at every step.

    Those values show whether ranks come together again between two looks, as with local SGD.
    """

    kinds = ("replicas_differ",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._exchange: Exchange | None = None
        self._count, self._last_step = 0, -1
        self._sentinel: Handle | None = None
        self._trail: list[Tensor] = []
        self._gradient = torch.empty(0, device="cpu")
        self._names: dict[int, tuple[int, list[str]]] = {}  # of each note that is on its way
        self._agreed: int | None = None
        self._gap: _Gap | None = None
        self._steps_apart, self._reunite = 0, False
        self._source: str | None = None

    def is_resting(self) -> bool:
        return self.context.world_size == 1

    def before_backward(self, graph: LossGraph) -> None:
        """The weights are now those that the forward pass has used."""
        if self.context.world_size == 1 or self._last_step == self.run.steps:
            return
        self._last_step = self.run.steps
        if self._exchange is None:
            if not (dist.is_available() and dist.is_initialized()):
                return
            peers = peers_of(self.context)
            self._source = self.context.source()
            everyone = list(range(dist.get_world_size()))
            self._exchange = Exchange(self.context, peers or everyone, "weights", self._compare)
        if self._sentinel is not None and len(self._trail) < _MAX_TRAIL:
            self._trail.append(sample_of(self._sentinel(), 8).clone())
        if is_look(self._count):
            self._look()
        elif self._exchange.is_waiting:
            self._exchange.poll()
        self._count += 1

    def before_update(self, step: Step) -> None:
        if self._sentinel is not None and is_look(self._count):
            sentinel = self._sentinel()
            self._gradient = checksum_of(None if sentinel is None else sentinel.grad)

    def _look(self) -> None:
        named = self._replicated()
        if not named:
            self._sentinel = None
            return
        last = next(reversed(named.values()))
        owners = self.run.weights.lineage(last)
        self._sentinel = handle_on(owners[0], last) if owners else None
        trail, self._trail = self._trail, []
        layout = zlib.crc32(str([(name, p.shape) for name, p in named.items()]).encode())
        self._names[self._count] = self.context.step, list(named)
        for number in list(self._names)[:-16]:
            del self._names[number]
        self.read_later(
            [self._gradient, *map(checksum_of, named.values()), *trail],
            partial(self._send, self._count, layout, len(named)),
        )

    def _replicated(self) -> dict[str, Tensor]:
        ddps: list[Any] = self.context.ddps
        skipped = {name for ddp in ddps for name in ddp.parameters_to_ignore}
        inside = {id(p) for d in ddps for n, p in d.module.named_parameters() if n not in skipped}
        return {
            name: p
            for name, p in self.run.weights.named.items()
            if type(p) is nn.Parameter and p.requires_grad and (id(p) in inside or not ddps)
            if not hasattr(p, "whole_shape")  # an engine's shard
        }

    def _send(self, number: int, layout: int, count: int, read: list[Tensor]) -> None:
        assert self._exchange is not None
        note = {
            "layout": layout,
            "gradient": read[0].tolist(),
            "weights": [sum(each.tolist()) for each in read[1 : count + 1]],
            "trail": [zlib.crc32(str(each.tolist()).encode()) for each in read[count + 1 :]],
        }
        self._exchange.send(number, note)

    def _compare(self, number: int, by_rank: dict[int, Any]) -> None:
        notes = list(by_rank.values())
        if number not in self._names or len({note["layout"] for note in notes}) > 1:
            return  # the ranks have different parts of a model
        step, names = self._names.pop(number)
        for values in zip(*(note["trail"] for note in notes), strict=False):
            self._reunite |= self._steps_apart > 0 and len(set(values)) == 1
            self._steps_apart = self._steps_apart + 1 if len(set(values)) > 1 else 0
        columns = list(zip(*(note["weights"] for note in notes), strict=True))
        differing = [at for at, column in enumerate(columns) if len(set(column)) > 1]
        if not differing:
            self._reunite |= self._gap is not None
            self._agreed, self._gap = step, None
            return
        first = dict(zip(by_rank, columns[differing[0]], strict=True))
        usual, count = Counter(first.values()).most_common(1)[0]
        gradients = [note["gradient"] for note in notes]
        self._gap = _Gap(
            self._agreed,
            step - max(self._steps_apart - 1, 0) if self._gap is None else self._gap.first,
            step,
            [names[at] for at in differing],
            [rank for rank in first if first[rank] != usual] if count > len(first) / 2 else [],
            any(gradients[0]) and all(each == gradients[0] for each in gradients),
        )
        self._judge(_PATIENCE)

    def before_finish(self) -> None:
        if self._exchange is not None and len(self._trail) >= _LEAST:
            self._look()

    def finish(self) -> None:
        if self._exchange is not None:
            self._exchange.finish()
            self._judge(_LEAST)

    def _judge(self, steps: int) -> None:
        gap = self._gap
        if gap is None or gap.latest - gap.first < steps or self._reunite:
            return
        is_tied = bool(self.context.ddps) or gap.same_gradients
        if not is_tied and gap.agreed is None:
            return  # shards, or models of the ranks' own
        if gap.agreed is None:
            advice = "Give all ranks the same weights at the start, and load checkpoints on all."
        elif gap.same_gradients:
            advice = "Give all ranks the same learning rate, optimizer state and skipped steps."
        else:
            advice = (
                "Call the DistributedDataParallel wrapper, not the module inside it, and leave "
                "no_sync() for the last backward of each update."
            )
        odd = ", ".join(map(str, gap.odd_ranks[:8]))
        self.report(
            "replicas_differ",
            f"the ranks have held different values of {NAMES} since step {gap.first}"
            + (f"; in {gap.names[0]}, all agree but rank {odd}" if odd else ""),
            advice,
            meant=not is_tied,
            step=gap.first if gap.agreed is None else max(gap.first - 1, gap.agreed),
            parameters=gap.names,
            source=self._source,
            evidence={
                "first_parameter": gap.names[0],
                "odd_ranks": gap.odd_ranks[:64],
                "agreed_at_step": gap.agreed,
                "differed_at_step": gap.first,
                "same_gradients": gap.same_gradients,
            },
        )
