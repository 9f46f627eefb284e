"""Zeros, ties, limits and odd dtypes, where other quantizers have had faults."""

import math

import pytest
import torch

from helpers.quantizing import DTYPES, FORMATS, STATEFUL, assert_same_bits, seeded
from opwatch import ConfigError
from opwatch_plugins.fake_quant import FakeQuantizer

LAYOUTS = [{}, {"axis": 0}, {"axis": 1}, {"group_size": 32}]


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros(name, device):
    x = seeded(32, 64).to(device)
    x[3], x[:, 5], x[7, :32] = 0, 0, 0
    for layout in LAYOUTS if name == "int" else LAYOUTS[:2]:
        out = FakeQuantizer(format=name, **layout)(x)
        assert out.isfinite().all() and not out[x == 0].any()
        assert_same_bits(FakeQuantizer(format=name, **layout)(x * 0), x * 0)


def test_a_block_scale_above_448_is_clamped(device):
    quantizer = FakeQuantizer(format="nvfp4")
    quantizer(torch.full((16,), 6.0 * 448, device=device))
    out = quantizer.eval()(torch.tensor([1e6, -1e6, 448, 0] * 4, device=device))
    assert out.tolist() == [6 * 448, -6 * 448, 448, 0] * 4


@pytest.mark.parametrize("tiny", [1e-4, 1e-20, 1e-33])
@pytest.mark.parametrize(
    ("options", "ends"),
    [
        ({}, [127, -127]),
        ({"rounding": "half_even", "narrow_range": False}, [127, -128]),
        ({"bits": 16, "narrow_range": False}, [32767, -32768]),
        ({"format": "fp8_e4m3"}, [448, -448]),
        ({"format": "fp8_e5m2"}, [57344, -57344]),
        ({"format": "nvfp4"}, [6, -6]),
    ],
)
def test_the_largest_input_with_a_tiny_scale_lands_at_the_right_end(options, ends, tiny, device):
    x = torch.tensor([1.0, -1.0] * 8, device=device)
    levels, values = FakeQuantizer(**options, dequantize=False), FakeQuantizer(**options)
    levels(x * tiny), values(x * tiny)
    x *= torch.finfo(torch.float32).max
    assert levels.eval()(x).tolist() == ends * 8
    if tiny > 1e-30 or options.get("format") != "nvfp4":  # its tensor scale stops at 2^-120
        expected = [tiny * end / ends[0] for end in ends] * 8
        assert values.eval()(x).tolist() == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_finite_input_never_gives_an_infinity(dtype, device):
    x = torch.tensor([1.0, -1.0, 0.5, 0] * 8, dtype=dtype, device=device) * torch.finfo(dtype).max
    for name in FORMATS:
        out = FakeQuantizer(format=name)(x)
        assert out.isfinite().all() and out.sign().equal(x.sign()), name
    for observer in STATEFUL:
        quantizer = FakeQuantizer(observer=observer, narrow_range=False, window=4)
        assert all(quantizer(x * share).isfinite().all() for share in (0.99, 1, 1))
        assert quantizer.scale.isfinite()


def test_ties(device):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -2.5, 0.5 - 2**-25, 126.5, 127], device=device)
    assert FakeQuantizer(rounding="half_away")(x).tolist() == [1, 2, 3, -1, -3, 0, 127, 127]
    assert FakeQuantizer(rounding="half_even")(x).tolist() == [0, 2, 2, 0, -2, 0, 126, 127]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_are_computed_in_float32(dtype, device):
    x = seeded(8, 64).to(device, dtype)
    for name in FORMATS:
        expected = FakeQuantizer(format=name)(x.float()).to(dtype)
        assert_same_bits(FakeQuantizer(format=name)(x), expected, name)


def test_levels_that_the_dtype_cannot_hold_come_as_float32(device):
    x = seeded(64).to(device, torch.bfloat16)
    assert FakeQuantizer(8, dequantize=False)(x).dtype == torch.bfloat16
    wide = FakeQuantizer(16, dequantize=False)
    assert_same_bits(wide(x), wide(x.float()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, device):
    layer, x = torch.nn.Linear(8, 8, device=device), seeded(4, 8).to(device)
    with torch.autocast(device.type, dtype):
        hidden = layer(x)
        out, weight = FakeQuantizer(4)(hidden), FakeQuantizer(4)(layer.weight)
    assert_same_bits(out, FakeQuantizer(4)(hidden))
    assert_same_bits(weight, FakeQuantizer(4)(layer.weight))
    out.sum().backward()
    assert layer.bias.grad.tolist() == [4] * 8


@pytest.mark.parametrize(("shape", "axis"), [((3001, 8), 0), ((5, 3001), 1), ((2, 1500, 4), 1)])
def test_more_than_1024_channels(shape, axis, device):
    x, quantizer = seeded(*shape), FakeQuantizer(axis=axis)
    out = quantizer(x.to(device))
    assert_same_bits(quantizer.scale, x.movedim(axis, 0).flatten(1).abs().amax(1))
    assert_same_bits(out.select(axis, -1), FakeQuantizer()(x.select(axis, -1)))


@pytest.mark.parametrize("name", FORMATS)
def test_nan_and_inf_stay_in_place_and_change_nothing_else(name, device):
    x = seeded(32, 64).to(device)
    x[0, 0], x[4, 40], x[31, 63], x[9] = math.nan, math.inf, -math.inf, math.nan
    for layout in LAYOUTS if name == "int" else LAYOUTS[:2]:
        clean = FakeQuantizer(format=name, **layout)(x.nan_to_num(0, 0, 0))
        assert_same_bits(FakeQuantizer(format=name, **layout)(x), clean.where(x.isfinite(), x))


@pytest.mark.parametrize("observer", ["abs_max", *STATEFUL])
def test_a_tensor_without_finite_values_leaves_the_observer_alone(observer, device):
    tried, spared = (FakeQuantizer(observer=observer, axis=0, window=2) for _ in range(2))
    for seed in range(3):
        tried(torch.tensor([[math.nan, math.inf]] * 4, device=device))
        x = seeded(4, 2, seed=seed).to(device)
        assert_same_bits(tried(x), spared(x))
    tried(x * math.nan)
    assert tried.state.equal(spared.state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1}, "bits must be from 2 to 16, not 1"),
        ({"bits": 17}, "bits must be from 2 to 16, not 17"),
        ({"bits": 4.5}, "bits=4.5"),
        ({"bits": 4, "format": "mxfp8"}, "mxfp8 has 8 bits"),
        ({"format": "fp4"}, "format='fp4'.*nvfp4"),
        ({"observer": "max"}, "observer='max'.*abs_max"),
        ({"observer": "ema_abs_max", "format": "mxfp4"}, "leave observer out"),
        ({"group_size": 0}, "group_size must be at least 1"),
        ({"group_size": 32, "format": "nvfp4"}, "blocks of 16"),
        ({"window": 0}, "window must be"),
        ({"rate": math.nan}, "rate must be"),
        ({"axis": 2}, r"axis 2 is out of range for the shape \[4096, 24\]"),
        ({"group_size": 16}, "group_size 16 does not divide 24"),
        ({"format": "mxfp4"}, "block size 32 does not divide 24"),
        ({"observer": "range_abs_max", "group_size": 2}, "1.8 GiB.*shorten the window"),
    ],
)
def test_bad_options(options, message, device):
    with pytest.raises(ConfigError, match=message):
        FakeQuantizer(**options)(torch.ones(4096, 24, device=device))


def test_tensors_that_cannot_be_quantized():
    with pytest.raises(ValueError, match=r"not torch\.int64"):
        FakeQuantizer()(torch.arange(3))
    with pytest.raises(ValueError, match="sparse"):
        FakeQuantizer()(torch.eye(3).to_sparse())
