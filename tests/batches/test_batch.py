import random
from collections import UserDict, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from helpers.batch_cases import Pair, assert_same, keyed, layout, rich_batch
from opwatch import OpwatchError
from opwatch.batches.batch import Batch, Layout
from opwatch.config import load_config


def ones(*shape):
    return torch.ones(shape)


def ragged(**fields):
    return Layout(ragged=load_config({"ragged": fields}).ragged)


def jagged(lengths):
    samples = [torch.full((n, 2), float(n)) for n in lengths]
    return torch.nested.nested_tensor(samples, layout=torch.jagged)


@pytest.mark.parametrize(
    ("data", "keys", "size"),
    [
        (ones(4, 2), [""], 4),
        (["a", "b", "c"], [""], 3),
        ([ones(4, 3), ones(4)], ["0", "1"], 4),
        ([ones(2, 3), ones(2, 3)], ["0", "1"], 2),
        ([ones(1, 3)], ["0"], 1),
        ([ones(5), ones(3), ones(7)], [""], 3),
        ([("a", "b", "c"), ("d", "e", "f")], ["0", "1"], 3),
        ([{"x": ones(3), "y": 1}, {"x": ones(3), "y": 0}], [""], 2),
        ([{"x": ones(3, 2)}, {"x": ones(3, 5)}], ["0.x", "1.x"], 3),
        ([[ones(4, 3), ones(4, 3)], ones(4)], ["0.0", "0.1", "1"], 4),
        ([[ones(2, 3), ones(2, 3)], ones(2)], ["0.0", "0.1", "1"], 2),
        ({"inputs": {"ids": ones(4, 9)}, "step": 3}, ["inputs.ids", "step"], 4),
        ({"rows": [ones(3), ones(3)], "y": ones(2)}, ["rows", "y"], 2),
        ({"rows": [ones(3), ones(1)]}, ["rows"], 2),
        ({"rows": [ones(3)]}, ["rows"], 1),
        ({"ids": [[1, 2, 3], [4, 5, 6]]}, ["ids"], 2),
        ({"images": [ones(3, n, n) for n in (4, 5, 6)], "y": ones(3)}, ["images", "y"], 3),
        (((ones(3, 4, 4), ones(3, 5, 5)), ({"box": ones(1)}, {"box": ones(2)})), ["0", "1"], 2),
        (Pair(ones(4), np.ones(4)), ["left", "right"], 4),
        ({0: ones(4), 1: jagged([1, 2, 3, 4])}, ["0", "1"], 4),
        ({"x": ones(0, 3), "text": []}, ["x", "text"], 0),
        (7, [], None),
        ("text", [], None),
        (None, [], None),
        (object(), [], None),
        (torch.tensor(1.0), [""], None),
    ],
)
def test_fields_and_size(data, keys, size):
    batch = Batch(data)
    assert (list(batch.fields), batch.size) == (keys, size)


def test_a_list_that_fits_both_readings_is_read_as_it_was_before():
    shared = Layout()
    tie = {"rows": [ones(2), ones(2)], "y": ones(2)}
    assert list(Batch({"rows": [ones(5), ones(1)], "y": ones(2)}, shared).fields) == ["rows", "y"]
    assert list(Batch(tie, shared).fields) == ["rows", "y"]
    assert list(Batch(tie, Layout()).fields) == ["rows.0", "rows.1", "y"]


def test_configured_keys_say_that_a_list_holds_fields():
    data = [torch.arange(5), torch.tensor([0, 2, 5])]
    batch = Batch(data, ragged(**{"0": {"offsets": "1"}}))
    assert_same(batch.take([1]).data, [torch.tensor([2, 3, 4]), torch.tensor([0, 3])])


def test_nothing_is_inspected_until_asked():
    batch = Batch({"a.b": ones(1), "a": {"b": ones(1)}})
    with pytest.raises(OpwatchError, match=r"two fields of the batch have the key 'a\.b'"):
        _ = batch.fields


@pytest.mark.parametrize("seed", range(20))
def test_take_and_join_equal_a_batch_built_from_those_samples(seed, device):
    rng = random.Random(seed)
    ids = rng.sample(range(50), rng.randint(3, 9))
    batch = Batch(rich_batch(ids, device), layout())
    picks = [rng.choices(range(len(ids)), k=rng.randint(0, 5)) for _ in range(3)]
    parts = [batch.take(rows) for rows in picks]
    for part, rows in zip(parts, picks, strict=True):
        assert_same(part.data, rich_batch([ids[row] for row in rows], device))
        assert (part.size, part.ids) == (len(rows), [ids[row] for row in rows])
    joined = parts[0].join(*parts[1:])
    assert_same(joined.data, rich_batch([ids[row] for rows in picks for row in rows], device))
    assert_same(batch.data, rich_batch(ids, device))


@pytest.mark.parametrize("rows", [slice(1, 3), range(1, 3), torch.tensor([1, 2]), [-3, -2]])
def test_rows_may_be_given_in_any_form_and_a_run_is_a_view(rows):
    data = torch.arange(4)
    taken = Batch(data).take(rows).data
    assert taken.tolist() == [1, 2]
    assert taken.data_ptr() == data[1:].data_ptr()


def test_a_row_past_the_end_is_refused():
    with pytest.raises(IndexError):
        Batch(ones(2)).take([2])


@dataclass(slots=True)
class Scaled:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x * 2


class Attributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.x = x


@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        Attributes,
        lambda x: UserDict(x=x),
        lambda x: defaultdict(list, x=x),
        lambda x: {"queue": deque([x, x, x, x])},
        lambda x: x.to_sparse(),
        lambda x: {"x": x, "names": np.array(["a", "b", "c"])[x.long()]},
    ],
)
def test_containers_keep_their_type(make):
    batch = Batch(make(torch.arange(3.0)))
    turned = batch.take([2]).join(batch.take([1, 0])).data
    expected = make(torch.tensor([2.0, 1.0, 0.0]))
    if isinstance(expected, dict) and "queue" in expected:
        assert type(turned["queue"]) is deque
        turned, expected = list(turned["queue"]), list(expected["queue"])
    assert_same(turned, expected)
    assert_same(getattr(turned, "x", None), getattr(expected, "x", None))


def test_batch_encoding():
    transformers = pytest.importorskip("transformers")
    data = transformers.BatchEncoding({"input_ids": torch.arange(6).view(3, 2)})
    taken = Batch(data).take([2]).data
    assert type(taken) is transformers.BatchEncoding
    assert taken.input_ids.tolist() == [[4, 5]]


def test_jagged_nested_tensors():
    batch = Batch(jagged([1, 3, 2]))
    assert_same(batch.take([2]).join(batch.take([]), batch.take([0, 1])).data, jagged([2, 1, 3]))
    assert batch.take([]).size == 0
    rows = batch.split(batch.data)[""]
    assert (rows.lengths(), rows[1].tolist()) == ([1, 3, 2], [[3.0, 3.0]] * 3)


def test_torchrec():
    cls = pytest.importorskip("torchrec").KeyedJaggedTensor
    batch = Batch({"sparse": keyed([4, 5, 6, 7], cls)})
    turned = batch.take([3, 1]).join(batch.take([0])).data["sparse"]
    assert_same(turned, keyed([7, 5, 4], cls))
    assert (turned.stride(), turned["item"].values().tolist()) == (3, [107, 107, 104, 104])


@pytest.mark.parametrize(
    ("value", "ids"),
    [
        (torch.tensor([7, 2**40]), [7, 2**40]),
        (torch.tensor([[7], [8]]), [7, 8]),
        (np.array(["a", "b"]), ["a", "b"]),
        (("a", b"b"), ["a", "b"]),
        ([torch.tensor(1), np.int32(2)], [1, 2]),
        ("one", ["one"]),
    ],
)
def test_ids_are_plain_values(value, ids):
    assert_same(Batch({"meta": {"id": value}}, Layout("meta.id")).ids, ids)


@pytest.mark.parametrize("extra", [{}, {"id": "train"}], ids=["missing", "constant"])
def test_a_key_without_a_value_for_each_sample_gives_none(extra):
    batch = Batch({"x": ones(2), **extra}, Layout("id", "id"))
    assert (batch.ids, batch.contents) == (None, None)


def test_an_anonymous_batch_has_no_ids_even_in_its_parts():
    batch = Batch(rich_batch([1, 2, 3]), layout())
    assert batch.ids == [1, 2, 3]
    hidden = batch._without_ids()
    assert hidden.data is batch.data
    assert (hidden.ids, hidden.contents, hidden.take([0]).ids) == (None, None, None)
    assert (batch.ids, batch.contents) == ([1, 2, 3], batch.data["text"])


def test_fields_that_disagree_are_named():
    batch = Batch({"x": ones(4, 2), "y": ones(3), "z": ones(4)})
    assert batch.size == 4
    with pytest.raises(OpwatchError, match="'y' has 3 samples, but 'x' has 4"):
        batch.take([0])


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (torch.tensor([0, 2, 4]), "run from 0 to 4, but must run from 0 to 5"),
        (torch.tensor([1, 2, 5]), "run from 1 to 5"),
        (torch.tensor([0, 6, 5]), "negative length"),
        (torch.tensor([0.0, 5.0]), "must be integers"),
        (torch.tensor([[0, 5]]), "must be integers along one axis"),
        (None, "needs a tensor or list at 'o'"),
    ],
)
def test_bad_offsets_are_refused(offsets, message):
    with pytest.raises(OpwatchError, match=message):
        Batch({"v": ones(5), "o": offsets}, ragged(v={"offsets": "o"})).check()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": ones(1, 3)}, "cannot join the field 'x'"),
        ({"x": ones(1, 2).double()}, "dtypes differ"),
        ({"x": ones(1, 2), "y": ones(1)}, "only some have the field 'y'"),
    ],
)
def test_batches_that_do_not_match_are_not_joined(other, message):
    with pytest.raises(OpwatchError, match=message):
        Batch({"x": ones(1, 2)}).join(Batch(other))


def test_split_fields_and_values_computed_from_them(device):
    data = rich_batch([3, 4, 5, 7], device)
    batch = Batch(data, layout())

    def samples(value, like=None, part=""):
        return [row.tolist() for row in batch.split(value, like)[part]]

    assert samples(data["id"]) == [3, 4, 5, 7]
    assert samples(data["tokens"]) == [[3, 3, 3], [], [5], [7, 7, 7]]
    assert samples(data["tokens"] + 1) == [[4, 4, 4], [], [6], [8, 8, 8]]
    assert samples(data["doc"]["words"]) == [[], [], [5, 5, 1], [7, 0, 7]]
    assert samples(data["sparse"], part="item") == [[103], [104, 104], [], [107, 107]]
    assert samples(data["rows"])[2] == [[5.0, 5.0]]
    assert samples(torch.arange(4), "doc.word_offsets") == [[], [0], [1, 2], [3]]
    with pytest.raises(OpwatchError, match="cannot divide 9 rows among 4 samples: no ragged"):
        batch.split(ones(9))
    with pytest.raises(OpwatchError, match="'id' is not a ragged field"):
        batch.split(ones(4), like="id")
    with pytest.raises(OpwatchError, match="without a first axis"):
        batch.split(data["scale"])


def test_split_does_not_guess_between_ragged_fields():
    data = {"a": ones(3), "la": [1, 2], "b": ones(3), "lb": [2, 1]}
    batch = Batch(data, ragged(a={"lengths": "la"}, b={"lengths": "lb"}))
    assert batch.split(ones(3), like="b")[""].lengths() == [2, 1]
    with pytest.raises(OpwatchError, match="several ragged fields"):
        batch.split(ones(3))


def test_derived_batches_keep_their_weight_and_stay_borrowed():
    batch = Batch(ones(2))
    batch.borrowed, batch.weight, batch.training = True, 0.0, False
    for derived in (batch.take([0]), batch._without_ids(), batch.with_data(ones(3))):
        assert (derived.borrowed, derived.weight, derived.training) == (True, 0.0, False)
