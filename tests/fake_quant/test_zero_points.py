"""`symmetric: false`, against torchao 0.18 and against its definition."""

import math

import pytest
import torch
from safetensors.torch import load_file

import opwatch
from helpers.quantizing import (
    DTYPES,
    RECORDINGS,
    STATEFUL,
    Net,
    assert_same_bits,
    config_of,
    data,
    seeded,
    watched,
)
from opwatch_plugins.fake_quant import FakeQuantizer

BLOCKS = {"1x16": {"group_size": 16}, "4x1": {"axis": 1}, "1x64": {"axis": 0}, "4x64": {}}


def test_torchao_results(device):
    recorded = load_file(RECORDINGS / "torchao_zero_points.safetensors")
    cases = [key.removesuffix("/levels") for key in recorded if key.endswith("/levels")]
    assert len(cases) == 30
    for case in cases:
        name, bits, block = case.split("/")
        x, options = recorded[f"{name}/x"].to(device), {"symmetric": False, **BLOCKS[block]}
        assert_same_bits(FakeQuantizer(int(bits), **options)(x), recorded[case], case)
        levels = FakeQuantizer(int(bits), dequantize=False, **options)(x)
        assert levels.cpu().equal(recorded[f"{case}/levels"].float()), case


@pytest.mark.parametrize("observer", ["abs_max", *STATEFUL])
def test_each_side_of_zero_has_an_observer_of_its_own(observer, device):
    options = {"observer": observer, "axis": 1, "window": 2}
    both = FakeQuantizer(symmetric=False, **options)
    above, below = FakeQuantizer(**options), FakeQuantizer(**options)
    for x in data(5, device):
        both(x), above(x.relu()), below((-x).relu())
        assert_same_bits(both.scale, torch.stack([above.scale, below.scale]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"group_size": 4}])
def test_zeros_extremes_and_what_is_not_finite(options, dtype, device):
    top = torch.finfo(dtype).max
    rows = [[0, 0, 0, 0], [top, -top, 0, 1], [math.nan, math.inf, -math.inf, 2], [math.nan] * 4]
    x = torch.tensor(rows, dtype=dtype, device=device)
    out = FakeQuantizer(4, symmetric=False, **options)(x)
    assert out.isfinite().equal(x.isfinite()) and not out[x == 0].any()
    assert_same_bits(out[~x.isfinite()], x[~x.isfinite()])


def test_only_clipped_values_lose_their_gradient(device):
    quantizer = FakeQuantizer(2, symmetric=False, zero_clipped_grad=True)
    quantizer(torch.tensor([-1.0, 2.0], device=device))
    x = torch.tensor([-1.6, -1.4, 0.4, 2.4, 2.6], device=device, requires_grad=True)
    out = quantizer.eval()(x)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([-1, -1, 0, 2, 2], [0, 1, 1, 1, 0])


def test_positive_values_gain_a_bit():
    x = seeded(4096).abs()
    errors = [(FakeQuantizer(4, symmetric=each)(x) - x).std() for each in (True, False)]
    assert errors[0] / errors[1] == pytest.approx(15 / 7, rel=0.05)


@pytest.mark.parametrize("options", [{"bits": 8, "axis": 0}, {"bits": 4, "group_size": 16}])
def test_the_exported_weight_is_still_levels_times_step(options):
    config = config_of({"select": "param:first.weight", "symmetric": False, **options}, export=True)
    _, monitor = watched(config, model := Net(), data(2))
    saved = load_file(monitor.run_dir / "fake_quant/quantized.safetensors")
    levels, step, zero = (
        saved[f"param:first.weight/{k}"] for k in ("levels", "step", "zero_point")
    )
    step, zero = (each.repeat_interleave(32 // each.shape[1], 1) for each in (step, zero))
    weight = model.first.weight
    assert_same_bits(levels * step, FakeQuantizer(symmetric=False, **options)(weight))
    stored = FakeQuantizer(symmetric=False, dequantize=False, **options)(weight)
    assert stored.equal((levels + zero).float())


def test_floats_have_no_zero_point():
    with pytest.raises(opwatch.ConfigError, match="only integers have zero points, not nvfp4"):
        FakeQuantizer(format="nvfp4", symmetric=False)
