"""Paddle 3.3.1's recorded results, bit for bit."""

import json

import pytest
import torch

from helpers.quantizing import RECORDINGS, assert_same_bits
from opwatch_plugins.fake_quant import FakeQuantizer


def cases_of(op):
    return json.loads((RECORDINGS / f"{op}.json").read_text(encoding="utf-8"))["cases"]


def quantizer_for(op, case, **options):
    away = case["round_type"] == 1
    return FakeQuantizer(
        bits=case["bit_length"],
        rounding="half_away" if away else "half_even",
        narrow_range=away,
        dequantize="dequantize" in op,
        **options,
    )


@pytest.mark.parametrize(
    "op",
    [
        "fake_quantize_abs_max",
        "fake_quantize_dequantize_abs_max",
        "fake_channel_wise_quantize_dequantize_abs_max",
    ],
)
def test_abs_max(op, device):
    for case in cases_of(op):
        quantizer = quantizer_for(op, case, axis=case.get("quant_axis"))
        out = quantizer(torch.tensor(case["x"], device=device).view(case["shape"]))
        assert_same_bits(out.flatten(), torch.tensor(case["out"]), case["name"])
        assert_same_bits(quantizer.scale.flatten(), torch.tensor(case["scale"]), case["name"])


@pytest.mark.parametrize(
    "op",
    [
        "fake_quantize_moving_average_abs_max",
        "fake_quantize_dequantize_moving_average_abs_max",
        "fake_quantize_range_abs_max",
    ],
)
def test_observers_with_memory(op, device):
    for case in cases_of(op):
        if "range" in op:
            quantizer = quantizer_for(
                op, case, observer="range_abs_max", window=case["window_size"]
            )
        else:
            options = {"observer": "moving_average_abs_max", "rate": case["moving_rate"]}
            quantizer = quantizer_for(op, case, **options)
            if case["init"]["state"]:
                start = torch.tensor([case["init"][key] for key in ("scale", "accum", "state")])
                quantizer.load_state_dict({"state": start.view(torch.int32)})
        scale = None
        for step in case["steps"]:
            out = quantizer.train(not step["is_test"])(torch.tensor(step["x"], device=device))
            assert_same_bits(out, torch.tensor(step["out"]), case["name"])
            scale = step.get("scale", scale)  # a test step may not record it
            assert_same_bits(quantizer.scale, torch.tensor(scale), case["name"])
