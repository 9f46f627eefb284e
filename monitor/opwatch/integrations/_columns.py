"""Carries sample ids and contents past Trainer's column filter and collator, unseen by both."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
            carried = self._as_tensor(columns, batch) if self.dispatched else columns
            if carried is not None:
                batch[_KEY] = carried
        return batch

    def _as_tensor(self, columns: dict[str, list[Any]], batch: Any) -> Tensor | None:
        """None if the batch has no row for each sample. An id that is too long is left out."""
        if self.sample_content in columns and self.sample_content != self.sample_id:
            texts = columns[self.sample_content]
            columns[self.sample_content] = [str(text)[:_CONTENT_CHARACTERS] for text in texts]
        samples = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        rows = [json.dumps(each, ensure_ascii=False, default=str).encode() for each in samples]
        size = next((len(tensor) for _, tensor in tensors_in(batch) if tensor.dim()), len(rows))
        if size != len(rows):
            return None
        rows = [row if len(row) <= _ROW_BYTES else b"{}" for row in rows]
        data = bytearray(b"".join(row.ljust(_ROW_BYTES) for row in rows))
        return torch.frombuffer(data, dtype=torch.uint8).view(len(rows), _ROW_BYTES)


def unload(inputs: Any, keys: Collection[str] = ()) -> Any:
    """Take what was carried out of `inputs`, and return the batch as the plugins should see it.

    A list of samples, which a trainer that generates is given, becomes columns to show `keys`.
    """
    if keys and is_uncollated(inputs):
        names = [name for name in inputs[0] if all(name in each for each in inputs)]
        plain = [name for name in names if not isinstance(inputs[0][name], Mapping)]
        columns = {key: [_find(each, key) for each in inputs] for key in (*plain, *keys)}
        return {key: each for key, each in columns.items() if all(v is not None for v in each)}
    if not isinstance(inputs, MutableMapping):
        return inputs
    columns = inputs.pop(_KEY, {})
    if isinstance(columns, Tensor):
        samples = [json.loads(row.tobytes()) for row in columns.cpu().numpy()]
        columns = {key: [each[key] for each in samples] for key in samples[0] if all(samples)}
    return {**inputs, **columns}


def is_carried(inputs: Any) -> bool:
    """Whether the ids of `inputs` are in the order in which the loader drew the samples."""
    return isinstance(inputs, MutableMapping) and isinstance(inputs.get(_KEY), dict)


def is_uncollated(inputs: Any) -> bool:
    return type(inputs) is list and bool(inputs) and all(isinstance(e, Mapping) for e in inputs)


def prompts_in(inputs: Any) -> list[list[str]]:
    """The texts of each sample's prompt, which is a string or a conversation."""
    if not is_uncollated(inputs):
        return []
    prompts = [list(_texts(each.get("prompt"))) for each in inputs]
    return prompts if all(prompts) else []


def _texts(prompt: Any) -> Iterator[str]:
    if isinstance(prompt, str):
        yield prompt
    elif isinstance(prompt, Mapping):
        yield from _texts(prompt.get("content", prompt.get("text")))
    elif isinstance(prompt, list):
        for each in prompt:
            yield from _texts(each)


def _find(sample: Any, key: str) -> Any:
    for part in [key] if key in sample else key.split("."):
        sample = sample.get(part) if isinstance(sample, Mapping) else None
    return sample.tolist() if hasattr(sample, "tolist") else sample
