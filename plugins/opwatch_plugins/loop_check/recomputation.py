"""A checkpointed block that gives other values in backward than it gave in forward."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.plugin import LossGraph, Op, Place
from opwatch_plugins.loop_check.probes import sample_of
from opwatch_plugins.loop_check.run import Check, Run

_EARLY_STEPS, _MAX_OPS = 8, 30_000
# Relative distances for float32 and for narrower dtypes. Kernels may add in another order, or be
# picked anew now that gradients are on.
_DIFFERS, _AGREES = (0.02, 0.06), (1e-3, 0.02)


class _Seen(NamedTuple):
    place: Place
    #: The op, and the shape and dtype of its result.
    form: tuple[Any, ...]
    #: It counts the stretches of recomputation. None in the forward pass.
    block: int | None


class Recomputation(Check):
    """Holds a sample of each recomputed op's result against those of all like ops in forward."""

    kinds = ("recomputation_differs",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._step: int | None = None
        self._seen: list[_Seen] = []
        self._samples: list[Tensor] = []
        self._block = 0

    def read_graph(self, graph: LossGraph, nodes: list[Any]) -> None:
        if (
            self._step is None
            and self.run.age < _EARLY_STEPS
            and any(map(graph.is_checkpointed, nodes))
        ):
            self._step = self.context.step
            self.run.wanting_ops.add(self)

    def on_op(self, op: Op) -> None:
        if op.phase != "forward":
            self._block += 1
            return
        schema, is_again = op.schema, op.place.recomputed
        if len(self._seen) == _MAX_OPS or schema.uninitialised or schema.collective:
            return
        if not (op.outputs and op.outputs[0].is_floating_point()) or op.outputs[0].is_nested:
            return
        # Running statistics and counters may move on. What matters is what is differentiated.
        is_differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in op.inputs)
        if (is_again and not is_differentiated) or _is_view(op):
            return
        output = op.outputs[0]
        form = op.name, output.shape, output.dtype
        self._seen.append(_Seen(op.place, form, self._block if is_again else None))
        self._samples.append(sample_of(output).clone())

    def ops_over(self) -> None:
        seen, samples, self._seen, self._samples = self._seen, self._samples, [], []
        if any(each.block is not None for each in seen):
            self.read_later(samples, partial(self._judge, seen))

    def _judge(self, seen: list[_Seen], samples: list[Tensor]) -> None:
        earlier: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        blocks: dict[int, list[tuple[_Seen, float]]] = defaultdict(list)
        for at, each in enumerate(seen):
            like = earlier[each.form]
            if each.block is None:
                like.append(at)
            elif len(samples[at]) and any(_same_place(each.place, seen[e].place) for e in like):
                others = torch.stack([samples[e] for e in like])
                blocks[each.block].append((each, _distance(samples[at], others)))
        for block in blocks.values():
            if block[-1][1] <= _AGREES[_is_narrow(block[-1][0])]:
                continue  # it took another way to the same result
            differing = [(each, gap) for each, gap in block if gap > _DIFFERS[_is_narrow(each)]]
            if differing:
                self._report(differing[0][0].place, differing[0][1], len(differing))
                return

    def _report(self, place: Place, distance: float, count: int) -> None:
        where = f" in {place.module}" if place.module else ""
        self.report(
            "recomputation_differs",
            f"a checkpoint recomputes other values than its forward pass gave, from {place.name}"
            f"{where} on, so its gradients are those of another function",
            "Leave preserve_rng_state=True. Inside the block, draw only from PyTorch's global "
            "generator, and change no state that the block reads.",
            step=self._step,
            module=place.module,
            source=place.source,
            evidence={"op": place.name, "relative_distance": distance, "differing_ops": count},
        )


def _is_view(op: Op) -> bool:
    inputs, output = op.inputs[:1], op.outputs[0]
    if op.schema.writes or not inputs or output.layout is not torch.strided:
        return False
    is_dense = inputs[0].layout is torch.strided
    return is_dense and inputs[0].untyped_storage() is output.untyped_storage()


def _same_place(one: Place, other: Place) -> bool:
    return (one.module is not None and one.module == other.module) or one.source == other.source


def _is_narrow(seen: _Seen) -> bool:
    return bool(seen.form[2].itemsize < 4)


def _distance(sample: Tensor, others: Tensor) -> float:
    """To the nearest of `others`, as a share of its length. The huge values of masks are capped."""
    sample, others = (each.double().nan_to_num().clamp(-1e4, 1e4) for each in (sample, others))
    lengths = torch.maximum(others.norm(dim=1), sample.norm()).clamp(min=1e-6)
    return float(((others - sample).norm(dim=1) / lengths).min())
