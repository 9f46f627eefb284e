"""A batch with every kind of field, built from sample ids, so that any selection can be checked."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass, fields, is_dataclass
from itertools import accumulate

import numpy as np
import torch

from opwatch.batches.batch import Layout
from opwatch.config import load_config

Pair = namedtuple("Pair", "left right")

SETTINGS = {
    "sample_id": "id",
    "sample_content": "text",
    "ragged": {
        "tokens": {"offsets": "token_offsets"},
        "tags": {"offsets": "token_offsets"},
        "doc.words": {"offsets": ["doc.sentence_offsets", "doc.word_offsets"]},
        "tree.leaves": {"lengths": ["tree.branches", "tree.twigs"]},
    },
}


@dataclass(frozen=True)
class Tree:
    branches: object
    twigs: object
    leaves: object


class Keyed:
    """The part of TorchRec's KeyedJaggedTensor that opwatch relies on."""

    def __init__(self, keys, values, lengths, weights=None):
        self._parts = keys, values, lengths, weights

    def keys(self):
        return self._parts[0]

    def values(self):
        return self._parts[1]

    def lengths(self):
        return self._parts[2]

    def weights_or_none(self):
        return self._parts[3]


def layout():

    config = load_config(SETTINGS)
    return Layout(config.sample_id, config.sample_content, config.ragged)


def keyed(ids, cls=Keyed, device="cpu"):
    bags = [[100 * key + i] * ((i + key) % 3) for key in range(2) for i in ids]
    values = torch.tensor([v for bag in bags for v in bag], dtype=torch.int64, device=device)
    lengths = torch.tensor([len(bag) for bag in bags], dtype=torch.int32, device=device)
    return cls(keys=["user", "item"], values=values, lengths=lengths, weights=values / 2)


def rich_batch(ids, device="cpu"):
    def ints(items, dtype=torch.int64):
        return torch.tensor(list(items), dtype=dtype, device=device)

    def marks(groups):
        return accumulate(map(len, groups), initial=0)

    column = ints(ids)[:, None]
    tokens = [[i] * (i % 4) for i in ids]
    docs = [[[i, s, 7][: (i + s) % 4] for s in range(i % 3)] for i in ids]
    sentences = [sentence for doc in docs for sentence in doc]
    words = [word for sentence in sentences for word in sentence]
    rows = [torch.full((i % 5 + 1, 2), float(i), device=device) for i in ids]
    return {
        "id": ints(ids),
        "text": [f'línea\t"{i}" 😀' * (i % 3) for i in ids],
        "half": (column * ints([1, 2, 3])).to(torch.bfloat16),
        "flag": column % 2 == 0,
        "array": np.array([[i, -i] for i in ids], dtype=np.int16).reshape(-1, 2),
        "pair": Pair(column * 1.5, OrderedDict(deep=(column + 1, tuple(f"n{i}" for i in ids)))),
        "tokens": ints(token for sample in tokens for token in sample),
        "tags": [f"t{token}" for sample in tokens for token in sample],
        "token_offsets": ints(marks(tokens), torch.int32),
        "doc": {
            "sentence_offsets": list(marks(docs)),
            "word_offsets": ints(marks(sentences)),
            "words": ints(words),
        },
        "tree": Tree(ints(map(len, docs)), ints(map(len, sentences)), ints(words, torch.int16)),
        "rows": rows,
        "targets": [{"box": row[:1], "name": f"b{i}"} for i, row in zip(ids, rows, strict=True)],
        "sparse": keyed(ids, device=device),
        "source": "corpus",
        "nothing": None,
        "scale": torch.tensor(0.5, device=device),
    }


def assert_same(actual, expected, where="batch"):
    """Equal values, dtypes, devices and container types."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor) and expected.is_nested:
        assert actual.layout == expected.layout, where
        assert_same(actual.unbind(), expected.unbind(), where)
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.device) == (expected.dtype, expected.device), where
        assert torch.equal(actual.to_dense(), expected.to_dense()), where
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype and np.array_equal(actual, expected), where
    elif hasattr(expected, "weights_or_none"):
        for part in ("keys", "values", "lengths", "weights_or_none"):
            assert_same(getattr(actual, part)(), getattr(expected, part)(), f"{where}.{part}")
    elif hasattr(expected, "keys"):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif is_dataclass(expected):
        for name in (field.name for field in fields(expected)):
            assert_same(getattr(actual, name), getattr(expected, name), f"{where}.{name}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_same(got, wanted, f"{where}.{index}")
    else:
        assert actual == expected, where
