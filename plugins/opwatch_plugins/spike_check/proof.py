"""Runs a spike's step again, unseen by the loop: as it was, and without the suspected samples."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opwatch.plugin import Context, Pass, Step, plain_tensor, tensors_in
from opwatch_plugins.spike_check.signals import Signals
from opwatch_plugins.spike_check.suspects import Suspect, by_pass

_DOMINANT = 0.8  # of a layer's squared gradient


@dataclass
class Proof:
    """If there is a `why_not`, the rest is None."""

    why_not: str | None = None
    loss: float | None = None
    #: Of this rank's samples alone, unless the gradients are sharded.
    norm: float | None = None
    norm_without: float | None = None
    #: The rank whose own gradients are far larger than the others', if there is one.
    rank: int | None = None
    #: The norm is of the same gradients as the step's.
    is_comparable: bool = False
    suspects: list[Suspect] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)


def prove(
    context: Context, step: Step, signals: Signals, suspects: list[Suspect], grown: Sequence[Tensor]
) -> Proof:
    """Every rank must call it. Without `suspects`, it looks for some in the `grown` gradients."""
    weights = [] if signals.norms is None else signals.norms.parameters
    with ExitStack() as hooks:
        shares = _Shares(context, () if suspects else grown, hooks)
        loss, squares, why_not = _run(step, weights, {})
    is_sharded = any(hasattr(each, "full_tensor") for each in weights)
    if why_not is None:
        suspects = suspects or shares.dominant(signals)
    ranks = step.gather([why_not, squares, bool(suspects)])
    if why_not := next((why for why, _, _ in ranks if why), None):
        return Proof(why_not)
    norms = [math.sqrt(each) for _, each, _ in ranks]
    proof = Proof(None, loss, math.hypot(*norms) if is_sharded else math.sqrt(squares))
    # An engine averages a rerun's gradients over the ranks, even if it shards nothing.
    proof.is_comparable = is_sharded or bool(context.engine) or len(ranks) == 1
    proof.suspects, proof.inexact = suspects, step.why_inexact
    if not proof.is_comparable and max(norms) > 3 * sorted(norms)[-2]:
        proof.rank = step.gather(context.rank)[norms.index(max(norms))]
    if any(has_suspects for _, _, has_suspects in ranks):
        _, squares, why_not = _run(step, weights, by_pass(signals, suspects))
        again = step.gather([why_not, squares])
        if suspects and not any(why for why, _ in again):
            proof.norm_without = math.sqrt(
                sum(each for _, each in again) if is_sharded else squares
            )
    return proof


def _run(step: Step, weights: list[Tensor], without: Any) -> tuple[float | None, float, str | None]:
    """The loss, the gradients' sum of squares, and why those are worthless, if they are."""
    with step.rerun(without=without) as rerun:
        if why_not := rerun.error or rerun.lacked:
            return (
                None,
                0.0,
                f"the rerun failed: {why_not}" if rerun.error else f"it lacks {why_not}",
            )
        if not (rerun.complete and rerun.left_out):
            return None, 0.0, "the loss cannot be computed again from what was recorded"
        gradients = (plain_tensor(each.grad) for each in weights if each.grad is not None)
        norms = [torch.linalg.vector_norm(g, dtype=_wide(g)).item() for g in gradients]
        losses = [loss.item().real for _, loss in rerun.outputs]
    scale = 1.0 if step.loss_scale is None else step.loss_scale.item()
    squares = (math.hypot(*norms) / scale) ** 2
    if not math.isfinite(squares):
        return None, 0.0, "the rerun's gradients are not finite"
    return (sum(losses) if losses else None), squares, None


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class _Shares:
    """A row adds to a layer's gradient in proportion to its input times its output's gradient."""

    def __init__(self, context: Context, weights: Sequence[Tensor], hooks: ExitStack) -> None:
        self._context = context
        self._rows: dict[nn.Module, list[tuple[Pass, tuple[int, ...], Tensor]]] = defaultdict(list)
        modules = context.named_modules()
        owners = {id(p): module for _, module in modules for p in module.parameters(recurse=False)}
        if context.engine:  # No module holds a shard.
            by_path, named = dict(modules), context.named_parameters().items()
            owners |= {id(shard): by_path[name.rpartition(".")[0]] for name, shard in named}
        self._layers = list(dict.fromkeys(owners[id(p)] for p in weights if id(p) in owners))
        for layer in self._layers:
            hooks.enter_context(layer.register_forward_hook(self._called))

    def _called(self, layer: nn.Module, args: Any, output: Any) -> None:
        if type(output) is not Tensor or not output.requires_grad or output.is_nested:
            return
        given = next((each for _, each in tensors_in(args) if type(each) is Tensor), None)
        if given is not None and output.dim() > 1 and given.shape[:1] == output.shape[:1]:
            is_input = (
                given.is_floating_point() and given.dim() > 1 and given.layout is torch.strided
            )
            size = _row_norms(given) if is_input else 1.0
            output.register_hook(partial(self._note, layer, self._context.current_pass, size))

    def _note(self, layer: nn.Module, of_pass: Pass, size: Any, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._rows[layer].append((of_pass, tuple(gradient.shape), size * _row_norms(gradient)))

    def dominant(self, signals: Signals) -> list[Suspect]:
        """The few samples that hold nearly all of the first such layer's gradient."""
        for layer in self._layers:
            found: dict[tuple[int, Any], Suspect] = {}
            total = sum(norms.square().sum().item() for _, _, norms in self._rows[layer])
            for of_pass, shape, norms in self._rows[layer] if 0 < total < math.inf else ():
                each = math.prod(shape[1:])
                worst = norms.topk(min(len(norms), max(signals.size // 4, 1)))
                spans = [range(at * each, (at + 1) * each) for at in worst.indices.tolist()]
                samples = of_pass.samples_at(shape, spans) if of_pass in signals.passes else None
                for sample, norm in zip(samples or (), worst.values.tolist(), strict=False):
                    if sample is not None:
                        batch = signals.passes.index(of_pass)
                        suspect = found.setdefault((batch, sample[:6]), Suspect(sample, batch))
                        suspect.gradient_share = (suspect.gradient_share or 0) + norm**2 / total
            ranked = sorted(found.values(), key=lambda each: -(each.gradient_share or 0))
            shares = [each.gradient_share or 0 for each in ranked]
            for count in range(1, min(len(ranked), signals.size // 4) + 1):
                rest = (1 - sum(shares[:count])) / (signals.size - count)
                is_apart = shares[count - 1] > max(25 * rest, 9 * max(shares[count:], default=0))
                if sum(shares[:count]) > _DOMINANT and is_apart:
                    return ranked[:count]
        return []


def _row_norms(tensor: Tensor) -> Tensor:
    rows = tensor.detach().flatten(1)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=_wide(rows))
    return norms.double()
