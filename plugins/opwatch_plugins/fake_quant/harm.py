"""How far a model's result is from that of the unquantized model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.plugin import ModelCall, tensors_in


class Harm(NamedTuple):
    """See the event `quant_sweep`. What the model's result does not give is None."""

    kl: float | None
    output_error: float
    loss_change: float | None


class Unquantized:
    """The unquantized result of one call: its main output, and its loss if it has one."""

    def __init__(self, call: ModelCall, result: Any, logits: bool | None) -> None:
        found = {key: tensor for key, tensor in tensors_in(result) if tensor.is_floating_point()}
        if not found:
            raise ValueError("the model returns no floating-point tensor")
        scalars = [key for key, tensor in found.items() if not tensor.dim()]
        others = [key for key, tensor in found.items() if tensor.dim()]
        self._loss_key = next(iter(_ending_in("loss", scalars) or scalars), None)
        self._key = (_ending_in("logits", others) or others or scalars)[0]
        is_named = bool(_ending_in("logits", [self._key]))
        output = found[self._key]
        self._are_logits = (is_named if logits is None else logits) and output.shape[-1:] > (1,)
        mask = call.arguments[1].get("attention_mask")
        self._kept = None  # the positions that are no padding
        if isinstance(mask, Tensor) and mask.shape == output.shape[:-1]:
            self._kept = mask.to(output.device).bool()
        # A copy, since the model may return a tensor that its next call overwrites.
        self._rows = self._rows_of(output).clone()
        self._is_masked = bool(self._rows.isinf().any())
        squares = (chunk.nan_to_num(0, 0, 0).square_().sum() for chunk in _chunks(self._rows))
        self._signal = float(sum(squares))
        self.loss = None if self._loss_key is None else found[self._loss_key].item()

    @property
    def is_usable(self) -> bool:
        """Logits may be masked with -inf."""
        rows = self._rows
        return bool(rows.numel() and (rows < math.inf).all()) and math.isfinite(self.loss or 0)

    def compare(self, result: Any) -> Harm:
        found = dict(tensors_in(result))
        rows, change = self._rows_of(found[self._key]), None
        if self._loss_key is not None and self.loss is not None:
            change = _inf_for_nan(found[self._loss_key].item() - self.loss)
        if rows.shape != self._rows.shape or not rows.numel():  # as a detector's boxes can be
            return Harm(math.inf if self._are_logits else None, math.inf, change)
        sums = torch.zeros(2, dtype=torch.float64, device=rows.device)
        for before, after in zip(_chunks(self._rows), _chunks(rows), strict=True):
            shift = after - before
            if self._is_masked:
                shift.masked_fill_(after == before, 0)
            sums[0] += shift.square().sum()
            if self._are_logits:
                sums[1] += _divergence(before, shift)
        noise, divergence = map(_inf_for_nan, sums.tolist())
        error = noise / self._signal if self._signal else math.inf if noise else 0.0
        return Harm(divergence / len(rows) if self._are_logits else None, error, change)

    def _rows_of(self, output: Tensor) -> Tensor:
        if self._kept is not None and self._kept.shape == output.shape[:-1]:
            return output[self._kept]
        return output.flatten(0, -2) if output.dim() > 1 else output.reshape(1, -1)


def _chunks(rows: Tensor) -> Iterator[Tensor]:
    """In float32. On the CPU they are small enough to stay in its cache."""
    elements = 1 << (17 if rows.is_cpu else 24)
    return (chunk.float() for chunk in rows.split(max(elements // (rows.shape[1] or 1), 1)))


def _divergence(logits: Tensor, shift: Tensor) -> Tensor:
    """The sum over rows of KL(logits, logits + shift). It overwrites `shift`.

    With c the shift less its mean under p, that is log(1 + sum p (exp(c) - 1 - c)). No term is
    negative, so float32 resolves the harm of one 8-bit layer, which p log(p / q) would not.
    """
    p = logits.softmax(-1)
    shift.sub_((p * shift).sum(-1, keepdim=True)).clamp_(max=80)
    return shift.expm1().sub_(shift).mul_(p).sum(-1).log1p_().sum()


def _ending_in(word: str, keys: list[str]) -> list[str]:
    return [key for key in keys if key.lower().endswith(word)]


def _inf_for_nan(value: float) -> float:
    return math.inf if math.isnan(value) else value
