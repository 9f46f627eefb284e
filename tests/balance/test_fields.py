"""The options, and what they read from a batch and do to it."""

import numpy as np
import pytest
import torch

from helpers.batch_cases import layout, rich_batch
from helpers.support import ROOT
from opwatch import ConfigError, OpwatchError
from opwatch.config import load_config
from opwatch.plugin import Batch
from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.measure import measure
from opwatch_plugins.balance.offer import make_offer
from opwatch_plugins.balance.padding import join_padded, trim

TOKENS = {"weight_by": "tokens"}


def test_the_shipped_config_loads():
    assert load_config(ROOT / "configs/balance.yaml").plugins["balance"].options.strategy == "cost"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "cost"}, "needs length or mask"),
        ({"padded": True}, "needs length or mask"),
        ({"length": "a", "mask": "b"}, "not both"),
        (TOKENS, "needs labels, mask or length"),
        ({"labels": "y"}, "need weight_by: tokens"),
        ({"cost": {"linear": 0}}, "cannot both be 0"),
        ({"accumulation": 0}, "accumulation"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"plugins": {"balance": options}})


@pytest.mark.parametrize(
    ("options", "lengths", "units"),
    [
        ({}, [1, 1, 1], [1, 1, 1]),
        ({"length": "id"}, [3, 4, 5], [1, 1, 1]),
        ({"length": "tokens", **TOKENS}, [3, 0, 1], [3, 0, 1]),
        ({"length": "token_offsets", "label_shift": 1, **TOKENS}, [3, 0, 1], [2, 0, 0]),
        ({"length": "doc.words"}, [0, 0, 3], [1, 1, 1]),
        ({"length": "rows"}, [4, 5, 1], [1, 1, 1]),
        ({"length": "sparse"}, [1, 3, 2], [1, 1, 1]),
        ({"mask": "mask", **TOKENS}, [3, 1, 0], [3, 1, 0]),
        ({"mask": "mask", "label_shift": 1, **TOKENS}, [3, 1, 0], [2, 0, 0]),
        ({"labels": "labels", **TOKENS}, [1, 1, 1], [2, 1, 0]),
        ({"labels": "labels", "label_shift": 1, **TOKENS}, [1, 1, 1], [1, 1, 0]),
        ({"labels": "bytes", **TOKENS}, [1, 1, 1], [1, 1, 1]),
        ({"labels": "id", "ignore_index": 4, **TOKENS}, [1, 1, 1], [1, 0, 1]),
        ({"labels": "tokens", "label_shift": 1, **TOKENS}, [1, 1, 1], [2, 0, 0]),
        ({"labels": "lists", **TOKENS}, [1, 1, 1], [1, 0, 2]),
    ],
)
def test_lengths_and_valid_tokens(options, lengths, units, device):
    data = rich_batch([3, 4, 5], device) | {
        "mask": torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]], device=device).bool(),
        "labels": torch.tensor([[5, 0, -100], [-100, 2, -100], [-100] * 3], device=device),
        "bytes": torch.full((3, 1), 156, dtype=torch.uint8, device=device),
        "lists": [[1, -100], [], [0, 0]],
    }
    measured = measure(BalanceConfig(**options), Batch(data, layout()), 3)
    assert [column.tolist() for column in measured] == [lengths, units]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": "size"}, "length is 'size', which is not in the batch; its keys are 'x'"),
        ({"length": "x"}, r"shape \(2, 3\).*name it as mask"),
        ({"length": "n"}, "holds -1"),
        ({"length": "step"}, "no entry for each sample"),
        ({"mask": "text"}, "does not hold numbers"),
        ({"pad": {"y": 0}}, "pad names 'y', which is not in the batch"),
        ({"pad": {"text": 0}}, "no dense tensor"),
        ({"pad": {"words": 0}}, "no dense tensor or array of numbers"),
        ({"pad": {"x": -100}}, "-100, does not fit its type, torch.uint8"),
        ({"pad": {"x": 0.5}}, "does not fit"),
    ],
)
def test_options_that_do_not_fit_the_batch(options, message):
    x = torch.ones(2, 3, dtype=torch.uint8)
    texts = {"text": ["a", "b"], "words": np.array(["a", "b"])}
    batch = Batch({"x": x, "n": torch.tensor([2, -1]), **texts, "step": 3})
    with pytest.raises(OpwatchError, match=message):
        make_offer(BalanceConfig(**options), batch)


@pytest.mark.parametrize(
    ("side", "expected"), [("right", [[1, -7], [2, 3]]), ("left", [[-7, 1], [2, 3]])]
)
@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_pieces_are_widened_and_trimmed_on_the_pad_side(side, expected, make):
    config = BalanceConfig(pad={"x": -7}, pad_side=side)
    wide = [2, 3, -7] if side == "right" else [-7, 2, 3]
    joined = join_padded(config, [Batch({"x": make([[1]])}), Batch({"x": make([wide])})])
    assert joined.data["x"].shape == (2, 3)
    assert trim(config, joined, longest=2).data["x"].tolist() == expected


def test_trimming_keeps_fields_in_line_and_tokens_that_look_like_padding():
    config = BalanceConfig(pad={"ids": 0, "labels": -100})
    data = {"ids": torch.tensor([[4, 0, 0, 0, 0]]), "labels": torch.tensor([[0, -100, -100, -100]])}
    trimmed = trim(config, Batch(data), longest=2).data
    assert (trimmed["ids"].tolist(), trimmed["labels"].tolist()) == ([[4, 0]], [[0]])
    unlisted = Batch(data | {"positions": torch.arange(5)[None]})
    assert trim(config, unlisted, longest=2) is unlisted
