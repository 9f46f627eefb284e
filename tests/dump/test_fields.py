"""Fields of every shape, dtype and kind of raggedness."""

import numpy as np
import pytest
import torch
from torch import nn

import opwatch
from helpers.dump_support import batches, config, rows, train

RAGGED = [[1, 2], [], [3], [4, 5, 6]]
IDS = ["a", "b", "c", "d"]
PICKED = {"all": [0, 1, 2, 3], "hash": [1, 3]}


def dumped(value, mode="all", selector="batch:v", ragged=None, **others):
    """Dump `value` as a field of the batch, or as the output of the module `out`."""
    model = nn.ModuleDict({"out": nn.Identity()})
    settings = config(dump={"fields": {"v": selector}, "mode": mode, "interval": 2})
    ids = ["a", "d", "b", "e"] if mode == "hash" else IDS
    batch = {"id": ids, "text": IDS, **others} | ({"v": value} if selector == "batch:v" else {})
    with opwatch.Monitor(settings | {"ragged": ragged or {}}, model) as monitor:
        for _ in monitor.batches([batch]):
            model["out"](value)
    return [{key: cell for key, cell in row.items() if key.startswith("v")} for row in rows()]


def column(*args, **kwargs):
    return [row["v"] for row in dumped(*args, **kwargs)]


@pytest.mark.parametrize(
    "dtype",
    "float64 float16 bfloat16 float8_e4m3fn int8 int64 uint16 uint64 bool".split(),  # noqa: SIM905
)
def test_every_dtype_is_exact(dtype, device):
    x = (torch.rand(4, 3, dtype=torch.float64) * 100).to(getattr(torch, dtype))
    found = column(x.to(device))
    assert found == x.tolist()
    assert type(found[0][0]) is type(x.tolist()[0][0])


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 0), (4, 2, 0, 3), (4, 2, 3, 1, 2)], ids=str)
def test_every_rank_keeps_its_shape(shape, device):
    x = torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape))))
    assert column(x, "hash") == x[PICKED["hash"]].tolist()


def test_complex_numbers_are_pairs(device):
    x = torch.tensor([1 + 2j, 3j, 0, -1], device=device).conj()
    assert column(x) == [[1, -2], [0, -3], [0, 0], [-1, 0]]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_rows_are_filled_in(convert, device):
    x = torch.eye(4, device=device)
    assert column(convert(x), "hash") == x[PICKED["hash"]].tolist()


def ragged_forms(device):
    tensors = [torch.tensor(row, dtype=torch.int64, device=device) for row in RAGGED]
    padded = nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    lengths = torch.tensor([len(row) for row in RAGGED], device=device)
    return {
        "list": tensors,
        "jagged": torch.nested.as_nested_tensor(tensors, layout=torch.jagged),
        "gaps": torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged),
    }


@pytest.mark.parametrize("selector", ["batch:v", "module:out"])
@pytest.mark.parametrize("mode", PICKED)
@pytest.mark.parametrize("form", ["list", "jagged", "gaps"])
def test_ragged_values(form, mode, selector, device):
    assert column(ragged_forms(device)[form], mode, selector) == [RAGGED[i] for i in PICKED[mode]]


@pytest.mark.parametrize("level", [{"offsets": [0, 2, 2, 3, 6]}, {"lengths": [2, 0, 1, 3]}])
def test_flat_values_under_the_ragged_key(level, device):
    ((kind, marks),) = level.items()
    flat, marks = torch.arange(1, 7, device=device), torch.tensor(marks, device=device)
    assert column(flat, "hash", ragged={"v": {kind: "marks"}}, marks=marks) == [[], [4, 5, 6]]


def test_an_activation_with_a_row_for_each_ragged_value(device):
    x = torch.randn(6, 2, device=device)
    others = {"tokens": torch.arange(6), "n": torch.tensor([2, 0, 1, 3])}
    found = column(x, "all", "module:out", {"tokens": {"lengths": "n"}}, **others)
    assert found == [part.tolist() for part in x.split([2, 0, 1, 3])]


def test_images_of_different_sizes(device):
    images = [torch.randn(2, height, 5 - height, device=device) for height in range(1, 5)]
    assert column(images, "hash") == [images[i].tolist() for i in PICKED["hash"]]


@pytest.mark.parametrize("value", [RAGGED, IDS, np.arange(8.0).reshape(4, 2)[::-1]], ids=type)
def test_lists_and_arrays(value):
    assert column(value) == (value.tolist() if isinstance(value, np.ndarray) else value)


@pytest.mark.parametrize("selector", ["batch:v", "module:out"])
def test_a_keyed_jagged_tensor_has_a_column_for_each_feature(selector):
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor")
    value = jagged.KeyedJaggedTensor(
        ["user", "item"],
        torch.arange(9),
        weights=torch.arange(9) / 2,
        lengths=torch.tensor([2, 0, 1, 3, 0, 1, 0, 2]),
    )
    assert dumped(value, "hash", selector) == [
        {"v.user": [], "v.item": [6], "v.user.weights": [], "v.item.weights": [3]},
        {
            "v.user": [3, 4, 5],
            "v.item": [7, 8],
            "v.user.weights": [1.5, 2, 2.5],
            "v.item.weights": [3.5, 4],
        },
    ]


def test_a_field_that_selects_several_tensors_names_each():
    value = {"logits": torch.ones(4), "extra": [torch.zeros(4)]}
    assert dumped(value, selector="module:out")[0] == {"v.logits": 1, "v.extra.0": 0}
    train(config("two", dump={"fields": {"h": "module:[bh]*", "one": "module:he*"}}), batches(1))
    assert list(rows("two/dump")[0])[-3:] == ["h.body", "h.head", "one"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.zeros(12, 5), r"shape \(12, 5\)"),
        (torch.tensor(1.0), r"shape \(\)"),
        ([torch.zeros(1), torch.zeros(1, 1)] * 2, "different kinds"),
        (torch.zeros(4, device="meta"), "no values"),
    ],
    ids=["flattened", "scalar", "mixed", "meta"],
)
def test_a_field_that_cannot_be_split_is_an_error(value, words):
    with pytest.raises(opwatch.ConfigError, match=f"'v'.*{words}"):
        dumped(value, selector="module:out")


@pytest.mark.parametrize("selector", ["param:head.weight", "loss", "module:body"])
def test_the_error_does_not_wait_for_a_chosen_sample(selector):
    data = [batch | {"x": batch["x"][:1]} for batch in batches(1, size=2)]
    with pytest.raises(opwatch.ConfigError, match="shape"):
        train(config(dump={"fields": {"v": selector}, "mode": "hash"}), data)
