"""The CUDA kernels against their PyTorch reference."""

import math
import random

import pytest
import torch

from helpers.quantizing import DTYPES, FORMATS, STATEFUL, assert_same_bits, seeded
from opwatch_plugins.fake_quant import FakeQuantizer
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource
from opwatch_plugins.fake_quant.scheme import BLOCK_SIZES, Scheme
from opwatch_plugins.fake_quant.stats import new_tally

pytestmark = pytest.mark.gpu
BOTH = {"symmetric": False, "rounding": "stochastic", "seed": 1}


def draw_case(rng):
    shape = [rng.choice([1, 2, 3, 8, 13, 40, 64]) for _ in range(rng.randint(1, 3))]
    options = {"format": rng.choice([*FORMATS, "int", "int", "int"]), "window": 2}
    axis = rng.randrange(len(shape))
    if options["format"] in BLOCK_SIZES or rng.random() < 0.4:
        size = BLOCK_SIZES.get(options["format"]) or rng.choice([1, 3, 8, 24, 32, 128, 512])
        shape = [min(length, 13) if size > 32 else length for length in shape]
        shape[axis] = size * rng.choice([1, 2, 5])
        options |= {"axis": axis, "group_size": size}
    elif rng.random() < 0.7:
        shape[rng.randrange(len(shape))] = rng.choice([7, 264, 1031])
        options["axis"] = axis
    if options["format"] == "int":
        options["bits"], options["narrow_range"] = rng.randint(2, 16), rng.random() < 0.5
        options["rounding"] = rng.choice(["half_away", "half_even"])
    if not options["format"].startswith("mx") and rng.random() < 0.5:
        options["observer"] = rng.choice(STATEFUL)
    return shape, Scheme(**options, dequantize=rng.random() < 0.8)


def draw_values(rng, shape, dtype):
    x = seeded(math.prod(shape) + 1, seed=rng.randrange(1000))
    x *= rng.choice([1, 1, 1, 1e-41, 1e-33, 1e-6, 1e4, 1e37])
    x = (x.relu() if rng.random() < 0.3 else x).to(dtype)
    for value in rng.sample([math.nan, math.inf, -math.inf, -0.0, torch.finfo(dtype).min], 2):
        x[rng.randrange(len(x))] = value
    return x


@pytest.mark.parametrize("seed", range(160))
def test_random_cases_match_the_reference(seed):
    rng = random.Random(seed)
    (shape, scheme), dtype = draw_case(rng), rng.choice(DTYPES)
    scheme = scheme.changed(symmetric=scheme.format != "int" or seed % 2 == 0)
    part = slice(1, None) if rng.random() < 0.2 else slice(-1)  # the first is not aligned
    extras, states = rng.random() < 0.5, [None, None]
    for source in (
        ScaleSource.OBSERVER,
        ScaleSource.OBSERVER,
        ScaleSource.OBSERVER,
        ScaleSource.FROZEN,
    ):
        values, results = draw_values(rng, shape, dtype), []
        for place, state in zip((torch.Tensor.cuda, torch.Tensor.cpu), states, strict=True):
            x = place(values)[part].view(shape)
            call = QuantizerCall(
                scheme, source, state, tally=new_tally(x.device) if extras else None
            )
            if seed % 4 >= 2:
                call.stream, call.key = place(torch.tensor(seed)), 2**61 + seed
            results.append((call.compute(x, wants_mask=extras), call))
        ((out, *mask), call), ((expected, *expected_mask), reference) = results
        states = [call.state, reference.state]
        assert_same_bits(out, expected, f"{shape} {dtype} {scheme}")
        assert scheme.microscaled or call.state.cpu().equal(reference.state)
        if extras:
            assert mask[0].cpu().equal(expected_mask[0])
            torch.testing.assert_close(call.tally.cpu(), reference.tally, rtol=1e-9, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [512, 1024, 2600])
def test_runs_that_end_at_or_inside_a_warps_span(length, dtype):
    x = seeded(3, 5, length).to(dtype)
    for scales in ({"axis": 1}, {"group_size": length}):
        for options in (scales, scales | BOTH):
            assert_same_bits(FakeQuantizer(**options)(x.cuda()), FakeQuantizer(**options)(x))


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": 1}, {"format": "nvfp4"}])
def test_more_than_2_to_the_31_elements(options):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    rows = seeded(2, 4096).to(torch.bfloat16).cuda()
    x = rows[:1].repeat(2**19 + 9, 1)
    x[-1] = rows[1] = rows[1] * 2
    out, expected = FakeQuantizer(**options)(x), FakeQuantizer(**options)(rows.cpu())
    assert_same_bits(out[[0, -1]], expected)
    assert out[:-1].amax(0).equal(out[:-1].amin(0))


@pytest.mark.parametrize(
    "options", [{}, {"axis": 0, "observer": "ema_abs_max"}, {"format": "mxfp4"}, BOTH]
)
def test_no_host_wait_and_no_memory_but_the_output(options):
    x, quantizer = torch.randn(256, 4096, device="cuda")[:, :2048], FakeQuantizer(**options)
    quantizer(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        quantizer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= 4 * x.numel() + 4 * 256


def test_the_current_stream_is_used():
    x, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    FakeQuantizer()(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        assert FakeQuantizer()(x.add_(2)).min().item() == 2


def test_streams_that_observe_at_once_keep_their_scales_apart():
    streams = [torch.cuda.Stream() for _ in range(2)]
    x, scales = torch.ones(1 << 24, device="cuda"), []
    torch.cuda.synchronize()
    for peak in range(41, 1, -1):
        with torch.cuda.stream(streams[peak % 2]):
            values, quantizer = x.clone(), FakeQuantizer()
            values[peak * 400_000 :][:1].fill_(peak)
            quantizer(values)
            scales.append(quantizer.scale)
    torch.cuda.synchronize()
    assert torch.stack(scales).tolist() == list(range(41, 1, -1))


@pytest.mark.parametrize("options", [{}, BOTH])
def test_a_cuda_graph_updates_the_observer_and_the_stream_at_each_replay(options):
    captured, eager = (FakeQuantizer(observer="moving_average_abs_max", **options) for _ in "ab")
    x, graph = seeded(64, 64).cuda(), torch.cuda.CUDAGraph()
    for quantizer in (captured, eager):
        quantizer(x[0, :7]), quantizer(x)  # a capture cannot load kernels
    with torch.cuda.graph(graph):
        out = captured(x)
    for factor in (3, 0.1):
        x.mul_(factor)
        graph.replay()
        assert_same_bits(out, eager(x))
