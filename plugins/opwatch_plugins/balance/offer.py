"""What a rank tells the others about its next batches: the exchange of sizes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from opwatch.plugin import Batch, is_keyed_jagged
from opwatch_plugins.balance import codec
from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.footprint import footprint
from opwatch_plugins.balance.measure import measure
from opwatch_plugins.balance.padding import check_pad, is_dense
from opwatch_plugins.balance.planners import Ints

LENGTH, UNITS, BYTES = 0, 1, slice(2, 4)  # the columns of `Offer.samples`
_COLUMNS = 4


@dataclass(frozen=True)
class Offer:
    """One batch, as the other ranks see it."""

    samples: Ints  # size x (length, units of the loss, host bytes, GPU bytes)
    fixed_bytes: Sequence[int] = (0, 0)
    forms: dict[str, str] | None = None  # by field; pieces can be joined if these are equal
    obstacle: str | None = None  # why its samples cannot move
    constants: dict[str, int] = field(default_factory=dict)  # checksums, by field

    def bytes_for(self, rows: Ints) -> Ints:
        total: Ints = self.samples[rows, BYTES].sum(0) + self.fixed_bytes
        return total


NOTHING = Offer(np.zeros((0, _COLUMNS), dtype=np.int64))


def make_offer(config: BalanceConfig, batch: Batch) -> Offer:
    """Raises OpwatchError for a batch that contradicts itself or the config."""
    if batch.data is None or (isinstance(batch.data, dict) and not batch.data):
        return NOTHING  # what a collate function returns when it has dropped every sample
    if batch.size is None and config.strategy != "cost" and config.weight_by == "samples":
        why = f"a batch of type {type(batch.data).__name__} has no tensor or list of samples"
        return Offer(np.array([[1, 1, 0, 0]]), obstacle=why)
    if not (size := batch.check()):
        return NOTHING
    check_pad(config, batch)
    samples = np.zeros((size, _COLUMNS), dtype=np.int64)
    samples[:, LENGTH], samples[:, UNITS] = measure(config, batch, size)
    try:
        fixed, samples[:, BYTES] = footprint(batch, size)
    except codec.Unsendable as error:
        return Offer(samples, obstacle=str(error))
    forms = {key: _form(value, key in config.pad) for key, value in batch.fields.items()}
    constants = {
        key: zlib.crc32(repr(value.item() if hasattr(value, "item") else value).encode())
        for key, value in batch.fields.items()
        if _is_host_scalar(value)
    }
    return Offer(samples, fixed.tolist(), forms, constants=constants)


def _is_host_scalar(value: Any) -> bool:
    """Reading one on a GPU would wait for it."""
    on_host = not getattr(value, "is_cuda", False)
    return isinstance(value, int | float | str) or (on_host and getattr(value, "ndim", None) == 0)


def _form(value: Any, padded: bool) -> str:
    if is_keyed_jagged(value):
        weights = codec.weights_of(value)
        parts = (_form(part, False) for part in (value.values(), value.lengths(), weights))
        return f"keyed by {list(value.keys())}: {', '.join(parts)}"
    if isinstance(value, torch.Tensor) and not is_dense(value):
        kind = "nested" if value.is_nested else "sparse"
        tail = value.shape[2:] if value.layout == torch.jagged else ()
        shape = list(value.shape[1:] if value.is_sparse else tail)
        return f"{kind} {value.dtype} {value.dim()}-d {shape} on {value.device.type}"
    if not is_dense(value) or not value.ndim:
        return "a list" if isinstance(value, list | tuple) else "a constant"
    axes = ", ".join(["n", *("*" if padded else str(size) for size in value.shape[1:])])
    if isinstance(value, np.ndarray):
        return f"an array of {'text' if value.dtype.kind in 'SU' else value.dtype} [{axes}]"
    return f"{value.dtype} [{axes}] on {value.device.type}"


def write_announcement(head: dict[str, Any], offers: Sequence[Offer]) -> bytes:
    described = [[len(o.samples), o.fixed_bytes, o.forms, o.obstacle, o.constants] for o in offers]
    tables = (offer.samples.astype("<i8", copy=False).tobytes() for offer in offers)
    return b"".join([codec.dumps([head, described]), b"\n", *tables])


def read_announcement(data: bytes) -> tuple[dict[str, Any], list[Offer]]:
    text, _, table = data.partition(b"\n")
    head, described = json.loads(text)
    samples, start, offers = np.frombuffer(table, "<i8").reshape(-1, _COLUMNS), 0, []
    for size, *rest in described:
        offers.append(Offer(samples[start : start + size], *rest))
        start += size
    return head, offers
