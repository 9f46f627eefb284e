"""Follows the largest attention logit of each layer."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from opwatch.plugin import Context, Readout

_FUSED = tuple(
    f"_scaled_dot_product_{name}"
    for name in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
)
OPS = (*_FUSED, "bmm", "baddbmm", "_softmax", "exp")
HIGH = 100.0
HIGH_FOR_EXP = 30.0  # A softmax that does not subtract its maximum overflows at 88.7.
_ROWS, _QUERIES, _KEYS = 2, 64, 2048  # the part of a fused attention's logits that is computed
_MOST_READINGS = 64
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_QUERY_OR_KEY = re.compile(r"(^|[._])(w?(q|k|qk|qkv|kv)|query|key|c_attn|in_proj)([._]|$)", re.I)


class Call(NamedTuple):
    module: str
    high: float
    readout: Readout


class Attention:
    def __init__(self, context: Context) -> None:
        #: After how many steps it wants its next reading, if that is urgent.
        self.every: int | None = None
        self._context = context
        self._product: tuple[int, int, str] | None = None  # its size, its last axis and its module
        self._readings: dict[str, list[list[float]]] = {}  # for each layer, steps with logits
        self._reported: dict[str, float] = {}

    def hear(
        self, op: str, given: dict[str, Any], result: Any, running: Callable[[], str]
    ) -> list[Call]:
        if op in _FUSED:
            return [Call(running(), HIGH, Readout.of(_largest_logit(given)))]
        if op.endswith("bmm"):
            self._product = result.numel(), result.shape[-1], running()
            return []
        logits = given["self"]
        is_last_axis = given.get("dim", -1) in (-1, logits.dim() - 1)
        if self._product is None or logits.dim() < 3 or not is_last_axis:
            return []
        (size, keys, module), is_real = self._product, logits.is_floating_point()
        if not (is_real and size and (logits.numel(), logits.shape[-1]) == (size, keys)):
            return []
        self._product = None
        return [Call(module, HIGH_FOR_EXP if op == "exp" else HIGH, Readout.of(logits.amax()))]

    def forget(self) -> None:
        self._product = None

    def see(self, step: int, calls: list[Call]) -> None:
        self.every, grown = None, []
        for layer, (value, high) in self._by_layer(calls).items():
            readings = self._readings.setdefault(layer, [])
            readings.append([step, value])
            if len(readings) > _MOST_READINGS:
                readings[2:-8] = readings[2:-8:2]
            if len(readings) < 3 or layer in self._reported:
                continue
            if _is_rising(readings) and value >= high:
                if len(readings) > 3 and _is_rising(readings[:-1]):
                    grown.append((value, layer))
                    continue
                self.every = 2
            elif value >= high / 4 and value > 1.2 * readings[-2][1] and _is_rising(readings):
                self.every = 2
        if grown:
            self._reported |= {layer: value for value, layer in grown}
            self._report(step, sorted(grown, reverse=True))

    def _by_layer(self, calls: list[Call]) -> dict[str, tuple[float, float]]:
        """Compiled code shows only an outer module, whose layers are then taken to run in order."""
        counts, numbers = Counter(each.module for each in calls), Counter[str]()
        found: dict[str, tuple[float, float]] = {}
        inner = {path: self._layers_in(path) for path, count in counts.items() if count > 1}
        for path, high, readout in calls:
            layers, layer = inner.get(path, []), path
            if layers and counts[path] % len(layers) == 0:
                layer = layers[numbers[path] % len(layers)]
            numbers[path] += 1
            if math.isfinite(value := readout.wait().item()):
                found[layer] = max((value, high), found.get(layer, (value, high)))
        return found

    def _layers_in(self, path: str) -> list[str]:
        prefix, modules = f"{path}." if path else "", self._context.named_modules()
        found = [
            p for p, m in modules if p.startswith(prefix) and _ATTENTION.search(type(m).__name__)
        ]
        return [p for p in found if p and not any(other.startswith(f"{p}.") for other in found)]

    def _report(self, step: int, grown: list[tuple[float, str]]) -> None:
        (value, layer), others = grown[0], len(grown) - 1
        (first_step, first), *_ = readings = self._readings[layer]
        message = (
            f"the largest attention logit in {layer or 'the model'} has grown from {first:.3g} at "
            f"step {first_step:.0f} to {value:.3g}, and is still rising"
        )
        prefix = f"{layer}." if layer else ""
        names = [
            name
            for name, p in self._context.named_parameters().items()
            if name.startswith(prefix) and p.dim() > 1 and _QUERY_OR_KEY.search(name[len(prefix) :])
        ]
        self._context.report_problem(
            "attention_logit_growth",
            message + (f", as in {others} more" if others else ""),
            "Normalise the queries and keys, cap the logits, or lower the learning rate",
            step=step,
            module=layer or None,
            parameters=names if layer else [],
            evidence={
                "largest_logit": value,
                "first": first,
                "readings": readings[-8:],
                "layers": {name: logit for logit, name in grown},
            },
        )

    def state_dict(self) -> dict[str, Any]:
        return {"readings": self._readings, "reported": self._reported}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readings, self._reported = state["readings"], state["reported"]


def _is_rising(readings: list[list[float]]) -> bool:
    """Twice its start, and up by a quarter in the last quarter of the run. Healthy growth slows."""
    (first_step, _), (step, value) = readings[0], readings[-1]
    earlier = [logit for at, logit in readings[:-1] if at <= step - (step - first_step) / 4]
    return value > max(
        2 * max(logit for _, logit in readings[:2]), 1.25 * max(earlier[-2:], default=0)
    )


def _largest_logit(given: dict[str, Any]) -> Tensor:
    """Of the last queries of the first rows. The fused op never shows its own."""
    queries, keys = given["query"][:_ROWS, :, -_QUERIES:], given["key"][:_ROWS, :, -_KEYS:]
    groups = queries.float().unflatten(1, (keys.shape[1], -1))
    logits = (groups @ keys.float().unsqueeze(2).mT).flatten(1, 2)
    logits = logits * (given.get("scale") or queries.shape[-1] ** -0.5)
    bias = given.get("attn_mask") if given.get("attn_bias") is None else given["attn_bias"]
    if bias is not None:
        logits = logits + (bias[:_ROWS] if bias.dim() == 4 else bias)[..., -_QUERIES:, -_KEYS:]
    if given["is_causal"]:
        logits = logits.tril(logits.shape[-1] - logits.shape[-2])
    largest: Tensor = logits.amax()
    return largest
