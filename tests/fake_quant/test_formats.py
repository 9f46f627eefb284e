"""Floating-point and block formats, against their definitions and against torchao 0.18."""

import math

import pytest
import torch
from safetensors.torch import load_file

from helpers.quantizing import RECORDINGS, assert_same_bits, seeded
from opwatch_plugins.fake_quant import FakeQuantizer


def table_of(exponent_bits, mantissa_bits, largest):
    """Every magnitude of a type, in the order of its codes, from the fields of each code."""
    bias, unit = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    values = [
        (mantissa / unit + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(unit)
    ]
    return [value for value in values if value <= largest]


E4M3, E5M2, E2M1 = table_of(4, 3, 448), table_of(5, 2, 57344), table_of(2, 1, 6)


def nearest(value, table):
    """Saturating, with ties to the even code."""
    code = min(range(len(table)), key=lambda code: (abs(table[code] - abs(value)), code % 2))
    return math.copysign(table[code], value)


def around_every_tie(table):
    values = torch.tensor(table)
    ties = (values[1:] + values[:-1]) / 2
    near = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    return torch.cat([near, -near])


@pytest.mark.parametrize(
    ("name", "table", "dtype"),
    [("fp8_e4m3", E4M3, torch.float8_e4m3fn), ("fp8_e5m2", E5M2, torch.float8_e5m2)],
)
def test_fp8_rounds_as_a_cast_does(name, table, dtype, device):
    x = around_every_tie(table)
    assert_same_bits(FakeQuantizer(format=name)(x.to(device)), x.to(dtype).float())
    levels = FakeQuantizer(format=name, dequantize=False)(x.to(device) / 1024)
    assert_same_bits(levels, x.to(dtype).float())


@pytest.mark.parametrize(("name", "table"), [("mxfp8", E4M3), ("mxfp4", E2M1)])
def test_mx_follows_its_specification(name, table, device):
    """OCP Microscaling 1.0, section 6.3, with the whole range of the E8M0 scale."""
    ties = around_every_tie(table)[:, None].expand(-1, 31)[:: len(table) // 8]
    blocks = torch.cat(
        [
            torch.cat([ties, torch.full_like(ties[:, :1], table[-1])], 1)[:, -32:],
            seeded(7, 32) * torch.tensor([1e-42, 1e-38, 1e-36, 1e-3, 1, 1e20, 5e37])[:, None],
        ]
    )
    expected = []
    for block in blocks.tolist():
        exponent = math.frexp(max(map(abs, block)))[1] - math.frexp(table[-1])[1]
        scale = 2.0 ** max(exponent, -127)
        known = {value: nearest(value / scale, table) * scale for value in set(block)}
        expected.append([known[value] for value in block])
    expected = torch.tensor(expected)
    assert_same_bits(FakeQuantizer(format=name)(blocks.to(device)), expected)
    columns = blocks.T.contiguous().to(device)
    assert_same_bits(FakeQuantizer(format=name, axis=0)(columns), expected.T)


def test_nvfp4_has_an_e4m3_scale_for_each_block_under_one_for_the_tensor(device):
    x = seeded(12, 16) * torch.logspace(-2, 1, 12)[:, None]
    unit = x.abs().max().item() / (6 * 448)
    expected = []
    for block in x.tolist():
        step = unit * nearest(max(map(abs, block)) / 6 / unit, E4M3)
        expected.append([nearest(value / step, E2M1) * step for value in block])
    out = FakeQuantizer(format="nvfp4")(x.to(device))
    torch.testing.assert_close(out.cpu(), torch.tensor(expected), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "nvfp4_quarter_scale"])
def test_torchao_results(name, device):
    recorded = load_file(RECORDINGS / "torchao.safetensors")
    cases = [key.removesuffix("/x") for key in recorded if key.endswith("/x")]
    assert len(cases) == 10
    for case in cases:
        x, quantizer = recorded[f"{case}/x"].to(device), FakeQuantizer(format=name[:5])
        if name.endswith("quarter_scale"):  # block scales pass 448
            quantizer(x / 4)
            quantizer.eval()
        assert_same_bits(quantizer(x), recorded[f"{case}/{name}"], case)


@pytest.mark.parametrize("bits", range(2, 17))
def test_every_width_follows_paddles_order_of_operations(bits, device):
    x, top = seeded(4099, seed=bits) * 37, torch.tensor(2.0 ** (bits - 1) - 1)
    scale = x.abs().max()
    scaled = (top * (1 / scale) * x).double()
    levels = ((scaled.abs() + 0.5).floor() * scaled.sign()).float()
    assert_same_bits(FakeQuantizer(bits, dequantize=False)(x.to(device)), levels)
    assert_same_bits(FakeQuantizer(bits)(x.to(device)), levels * scale / top)


@pytest.mark.parametrize(("axis", "size"), [(None, 8), (2, 6), (1, 4), (0, 2), (-1, 1)])
def test_each_group_is_quantized_as_a_tensor_of_its_own(axis, size, device):
    x = seeded(2, 8, 24).to(device)
    out = FakeQuantizer(4, axis=axis, group_size=size)(x)
    groups, results = (
        t.movedim(-1 if axis is None else axis, -1).reshape(-1, size) for t in (x, out)
    )
    assert_same_bits(results, FakeQuantizer(4, axis=0)(groups))
    assert_same_bits(results[5], FakeQuantizer(4)(groups[5]))
