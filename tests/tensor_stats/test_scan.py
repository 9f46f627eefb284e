"""The kernel and its reference against exact arithmetic, PyTorch's casts and Paddle's counts."""

import json
import math
import random
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from opwatch.gpu.budget import Budget
from opwatch.gpu.slots import Slots
from opwatch_plugins.tensor_stats import kernel, reference, row

PADDLE = json.loads((Path(__file__).parent / "check_numerics.json").read_text())["cases"]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OTHERS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.int8, torch.int16]
OTHERS += [torch.int32, torch.int64, torch.uint32]
EXACT = ("min", "max", *row.COUNTS)


def scan(tensor, extras=False):
    if tensor.is_cuda:
        slots = Slots(tensor.device, row.width(extras), Budget())
        launcher = kernel.Launcher(tensor.device, extras, extras, Budget().empty)
        launcher.scan(tensor, slots)
        launcher.scan(tensor, slots)
        rows = slots.collect().wait().numpy()
        assert (rows[0] == rows[1]).all(), "the same tensor gave other bits the second time"
    else:
        rows = reference.scan(tensor, extras, extras)[None]
    found = {k: v.item() for k, v in row.statistics(rows[:1], np.array([tensor.numel()])).items()}
    if extras:
        (start,), (counts,) = row.histograms(rows[:1])
        found["histogram"] = {e: n for e, n in enumerate(counts, start) if n}
        found["fingerprint"] = row.fingerprints(rows)[0]
    return found


def assert_same(found, expected, note=""):
    spread = max(expected["std"], 1e-300) if math.isfinite(expected["std"]) else 1
    for key, value in expected.items():
        if key in ("mean", "std", "l2"):
            close = pytest.approx(value, rel=2e-6, abs=1e-6 * spread * (key == "mean"), nan_ok=True)
        else:
            close = pytest.approx(value, rel=0, abs=0, nan_ok=True) if key in EXACT else value
        assert found[key] == close, (key, note)


def splitmix(state):
    z = state % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def awkward(count, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, generator=generator)
    if not dtype.is_floating_point:
        return (x.abs() * 40).to(dtype) if dtype == torch.uint32 else (x * 40).long().to(dtype)
    x *= 10 ** (torch.rand(count, generator=generator) * 15 - 10)
    x[torch.rand(count, generator=generator) < 0.1] = 0
    for special in (math.nan, math.inf, -math.inf, -0.0)[: seed % 5]:
        x[torch.randint(count, (2,), generator=generator)] = special
    return x.to(dtype)


@pytest.mark.parametrize("case", PADDLE, ids=lambda case: f"{case['name']}-{case['dtype']}")
def test_paddles_recordings(case, device):
    x = torch.tensor([float(v) for v in case["x"]], dtype=getattr(torch, case["dtype"]))
    found = scan(x.to(device))
    assert [found[k] for k in row.COUNTS[:3]] == [case[k] for k in row.COUNTS[:3]]
    if x.isfinite().all() and x.abs().max() < 1e39:
        for key in ("min", "max", "mean"):
            assert found[key] == pytest.approx(float(case[key]), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_overflow_and_flush_are_what_a_cast_does(dtype, device):
    if dtype == torch.float32:
        edges = torch.tensor([2.0**-25, 2.0**-10, 65520, 65504, 464, 448, 1e-45]).view(torch.int32)
        x = (edges[:, None] + torch.arange(-1, 2, dtype=torch.int32)).view(dtype).flatten()
        x = torch.cat([x, -x]).repeat(500)
    else:
        x = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = x[x.isfinite()].float()
    # A cast to float8 saturates or gives NaN, by version. Halved, 448 and its neighbours fit.
    over_8 = (finite / 2).clamp(-448, 448).to(torch.float8_e4m3fn).float().abs() > 224
    for tensor in (x, x[x.isfinite()]):
        found = scan(tensor.to(device))
        assert found["fp16_overflow"] == finite.half().isinf().sum()
        assert found["fp16_flush"] == ((finite.half() == 0) & (finite != 0)).sum()
        assert found["fp8_overflow"] == over_8.sum()
        flushed = finite.to(torch.float8_e4m3fn).float() == 0
        assert found["fp8_flush"] == (flushed & (finite != 0)).sum()
        assert found["num_zero"] == (finite == 0).sum()


@pytest.mark.parametrize(
    ("dtype", "mean", "spread", "first"),
    [
        (torch.float32, 1e6, 0.1, None),
        (torch.float32, 1e6, 0.1, math.nan),
        (torch.float32, 0, 1, 1e7),
        (torch.float32, 1e37, 5e37, None),
        (torch.float32, 0, 1e-30, None),
        (torch.float32, 0, 1e-42, None),
        (torch.float32, 0.1, 0, None),
        (torch.bfloat16, 1000, 4, None),
        (torch.bfloat16, 1e-30, 1e-31, None),
        (torch.float16, 30000, 20, None),
        (torch.float64, 1e12, 0.01, None),
    ],
    ids=str,
)
def test_moments_match_exact_arithmetic(dtype, mean, spread, first, device, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 50_000)
    x = torch.randn(2000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x = (mean + spread * x).to(dtype).repeat(100)
    if first is not None:
        x[0] = first
    values = {Fraction(v): n for v, n in Counter(x[x.isfinite()].tolist()).items()}
    count = sum(values.values())
    centre = sum(v * n for v, n in values.items()) / count
    variance = sum((v - centre) ** 2 * n for v, n in values.items()) / count
    l2 = math.sqrt((variance + centre**2) * count)
    found = scan(x.to(device))
    assert_same(found, {"mean": float(centre), "std": math.sqrt(variance), "l2": l2})
    assert abs(found["mean"] - centre) <= 1e-6 * math.sqrt(variance) + 1e-15 * abs(centre)


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_fingerprint_and_histogram_follow_their_definitions(dtype, device, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 4000)
    x = awkward(9001, dtype, seed=4)
    data, size = bytes(x.view(torch.uint8).tolist()), dtype.itemsize
    bits = [int.from_bytes(data[i : i + size], "little") for i in range(0, len(data), size)]
    expected = sum(splitmix(b + i * 0x9E3779B97F4A7C15) for i, b in enumerate(bits, 1)) % 2**64
    sizes = [abs(v) for v in x.double().tolist() if v and math.isfinite(v)]
    found = scan(x.to(device), extras=True)
    assert found["fingerprint"] == f"{expected:016x}"
    assert found["histogram"] == Counter(math.frexp(v)[1] - 1 for v in sizes)
    assert_same(found, scan(x))


def test_the_histogram_spans_float32_and_clamps_float64(device):
    x = torch.tensor([1e-45, 1e-39, 3e38, 0.0]).repeat(2048).to(device)
    assert scan(x, True)["histogram"] == {-149: 2048, -130: 2048, 127: 2048}
    x = torch.tensor([1e-300, 1e100], dtype=torch.float64, device=device)
    assert scan(x, True)["histogram"] == {-149: 1, 127: 1}


def test_the_fingerprint_sees_order_sign_and_length(device):
    lists = ([1.0, 2.0], [2.0, 1.0], [0.0], [-0.0], [0.0, 0.0], [-1.0, -2.0], [1.0, 2.0, 0.0])
    prints = {scan(torch.tensor(x, device=device), True)["fingerprint"] for x in lists}
    assert len(prints) == len(lists)


def random_view(seed, dtype, device):
    pick = random.Random(seed)
    shape = [pick.choice([1, 2, 3, 8, 16, 48]) for _ in range(pick.randint(0, 2))]
    shape.append(pick.choice([1, 7, 64, 256, 1000]))
    skip = pick.choice([0, 0, 1, 3])
    x = awkward(math.prod(shape) + skip, dtype, seed).to(device)[skip:].view(shape)
    for _ in range(pick.randint(0, 3)):
        axis = pick.randrange(x.dim())
        x = pick.choice(
            [
                x.transpose(axis, -1),
                x.narrow(axis, x.size(axis) // 2, -(-x.size(axis) // 2)),
                x.movedim(axis, 0)[::2],
                x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
            ]
        )
    return x


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
def test_any_strides_give_the_result_of_a_dense_cpu_copy(dtype, extras, device):
    for seed in range(60 if device.type == "cuda" else 8):
        x = random_view(seed, dtype, device)
        assert_same(
            scan(x, extras), scan(x.cpu().contiguous(), extras), (seed, x.shape, x.stride())
        )


def test_without_finite_values_there_is_no_mean(device):
    found = scan(torch.tensor([math.nan, math.inf] * 5000, device=device))
    assert all(math.isnan(found[key]) for key in ("min", "max", "mean", "std"))
    assert (found["l2"], found["num_nan"], found["num_inf"]) == (0, 5000, 5000)


@pytest.mark.gpu
def test_more_axes_than_the_kernel_takes():
    x = awkward(3**10, torch.float32, 1).cuda().view([3] * 10)[(slice(2),) * 10]
    assert_same(scan(x, True), scan(x.cpu(), True))


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    x = torch.zeros(2**32 + 4099, dtype=torch.bfloat16, device="cuda")
    x[-1], x[2**32 - 5], x[2**31 + 1] = math.nan, 3, -4
    for view in (x, x[3:].view(-1, 4096)[:, 8:]):
        found = scan(view)
        assert (found["num_nan"], found["max"], found["min"]) == (1, 3, -4)
        assert (found["num_zero"], found["l2"]) == (view.numel() - 3, pytest.approx(5))


@pytest.mark.gpu
@pytest.mark.parametrize("extras", [False, True])
def test_tensors_that_share_a_launch_get_the_same_bits(extras):
    draw = random.Random(0)
    sizes = [draw.choice([1, 7, 5000, 70_001, 3_000_000]) for _ in range(3 * kernel.MAX_JOBS)]
    sizes += [3] * 2 * kernel.MAX_JOBS
    dtypes = torch.float32, torch.bfloat16, torch.int8
    whole = {dtype: awkward(3_000_008, dtype, seed=4).cuda() for dtype in dtypes}
    tensors = [whole[draw.choice(dtypes)][draw.randrange(8) :][:size] for size in sizes]
    tensors[5] = whole[torch.float32][::2]
    device = tensors[0].device
    slots = Slots(device, row.width(extras), Budget())
    launcher, found = kernel.Launcher(device, extras, extras, Budget().empty), []
    for may_wait in False, True, True:
        for tensor in tensors:
            launcher.scan(tensor, slots, may_wait)
        launcher.flush()
        found.append(slots.collect().wait())
    assert found[0].equal(found[1]) and found[0].equal(found[2])
