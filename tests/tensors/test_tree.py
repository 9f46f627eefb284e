"""The walk finds each tensor wherever it is, and rebuilds what it was found in."""

import random
import sys
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch

from opwatch.plugin import map_tensors, tensors_in

Pair = namedtuple("Pair", "a b")
SCALARS = [0.5, 7, True, None, "text", b"bytes", np.float32(1), range(3)]


@dataclass(frozen=True)
class Record:
    a: Any
    b: Any


SEQUENCES = [list, list, tuple, deque]
MAPPINGS = [dict, OrderedDict, UserDict, lambda items: defaultdict(list, items)]
RECORDS = [lambda items: Pair(**items), lambda items: Record(**items)]


def random_tree(pick, leaf, key="", depth=3):
    """`leaf(key)` stands wherever a tensor belongs."""
    if not depth or pick.random() < 0.15 * (3 - depth):
        return leaf(key) if pick.random() < 0.3 else pick.choice(SCALARS)
    kind = pick.choice(SEQUENCES + MAPPINGS + RECORDS)
    names = range(pick.randint(0, 5)) if kind in SEQUENCES else "ab"
    items = {n: random_tree(pick, leaf, f"{key}.{n}".lstrip("."), depth - 1) for n in names}
    return kind(items.values() if kind in SEQUENCES else items)


def test_every_tensor_is_found_and_replaced_under_its_key():
    for seed in range(300):
        placed = {}
        tree = random_tree(random.Random(seed), lambda k, p=placed: p.setdefault(k, torch.ones(())))
        assert [(k, id(t)) for k, t in tensors_in(tree)] == [(k, id(t)) for k, t in placed.items()]
        expected = random_tree(random.Random(seed), str.upper)
        assert repr(map_tensors(tree, lambda key, _: key.upper())) == repr(expected), seed
        assert map_tensors(tree, lambda _, tensor: tensor) is tree
        assert repr(map_tensors(tree, lambda _, tensor: tensor, copy=True)) == repr(tree)


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("at", [1, 500, 999])
def test_scalars_around_a_tensor_do_not_hide_it(kind, at):
    items = [0.5] * 1000 + [None]
    items[at] = {"x": torch.ones(1)}
    assert [key for key, _ in tensors_in(kind(items))] == [f"{at}.x"]


def test_a_copy_does_not_follow_a_list_of_scalars():
    ids = [1, 2]
    kept = map_tensors({"ids": ids}, None, copy=True)
    ids.pop()
    assert kept == {"ids": [1, 2]}


@pytest.mark.parametrize("item", [7, "text", np.int64(7)])
def test_a_long_list_of_scalars_costs_no_more_calls_than_a_short_one(item):
    def calls(value):
        events, before = [], sys.getprofile()
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            list(tensors_in(value))
        finally:
            sys.setprofile(before)
        return len(events)

    assert calls([item] * 10_000) < calls([item]) + 100
