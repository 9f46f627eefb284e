"""Carries sample ids and contents past Trainer's column filter and collator, unseen by both."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwatch.errors import OpwatchError
from opwatch.tensors.tree import tensors_in

_KEY = "_opwatch"
_ROW_BYTES = 2048
_CONTENT_CHARACTERS = 256  # so that a row has room for them, however JSON spells them


@dataclass
class Carrier:
    """A collator around the user's, which gets the samples that it would have got anyway."""

    collate: Callable[[Any], Any]
    sample_id: str | None
    sample_content: str | None
    hidden: Collection[str]  # columns that Trainer would have dropped
    #: Accelerate cuts rank 0's batches up for all ranks, which only tensors bear.
    dispatched: bool = False

    def __call__(self, samples: Any) -> Any:
        if not (isinstance(samples, list) and all(isinstance(s, Mapping) for s in samples)):
            return self.collate(samples)
        keys = filter(None, (self.sample_id, self.sample_content))
        columns = {key: [_find(sample, key) for sample in samples] for key in keys}
        columns = {key: values for key, values in columns.items() if None not in values}
        if self.hidden:
            samples = [{k: v for k, v in s.items() if k not in self.hidden} for s in samples]
        batch = self.collate(samples)
        if columns and isinstance(batch, MutableMapping):
            batch[_KEY] = self._as_tensor(columns, batch) if self.dispatched else columns
        return batch

    def _as_tensor(self, columns: dict[str, list[Any]], batch: Any) -> Tensor:
        if self.sample_content in columns and self.sample_content != self.sample_id:
            texts = columns[self.sample_content]
            columns[self.sample_content] = [str(text)[:_CONTENT_CHARACTERS] for text in texts]
        samples = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        rows = [json.dumps(each, ensure_ascii=False, default=str).encode() for each in samples]
        size = next((len(tensor) for _, tensor in tensors_in(batch) if tensor.dim()), len(rows))
        if size != len(rows) or max(map(len, rows)) > _ROW_BYTES:
            why = "the collator packs the samples" if size != len(rows) else "an id is too long"
            raise OpwatchError(
                f"cannot keep sample ids in batches that Accelerate dispatches, since {why}. Pass "
                "accelerator_config={'dispatch_batches': False} to TrainingArguments"
            )
        data = bytearray(b"".join(row.ljust(_ROW_BYTES) for row in rows))
        return torch.frombuffer(data, dtype=torch.uint8).view(len(rows), _ROW_BYTES)


def unload(inputs: Any) -> Any:
    """Take what was carried out of `inputs`, and return the batch as the plugins should see it."""
    if not isinstance(inputs, MutableMapping):
        return inputs
    columns = inputs.pop(_KEY, {})
    if isinstance(columns, Tensor):
        samples = [json.loads(row.tobytes()) for row in columns.cpu().numpy()]
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {**inputs, **columns}


def _find(sample: Any, key: str) -> Any:
    for part in [key] if key in sample else key.split("."):
        sample = sample.get(part) if isinstance(sample, Mapping) else None
    return sample.tolist() if hasattr(sample, "tolist") else sample
