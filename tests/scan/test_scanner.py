import math
import random
import subprocess
import sys

import pytest
import torch

from opwatch.gpu.budget import Budget
from opwatch.gpu.slots import Slots
from opwatch.scan.alarm import Alarm
from opwatch.scan.layout import FORMATS, layout_of
from opwatch.scan.scanner import Scanner

NAN, INF = math.nan, math.inf
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture
def scanner():
    return Scanner(lambda device, width: Slots(device, width, Budget(None, None)))


def kind_of(number):
    parts = [number.real, number.imag]
    tests = [math.isnan, INF.__eq__, (-INF).__eq__]
    return next((kind for kind, test in enumerate(tests) if any(map(test, parts))), None)


def by_hand(tensor, samples):
    """The counts, the first three and the rows, from Python's own numbers."""
    wide = (
        tensor.resolve_conj()
        .resolve_neg()
        .to(torch.cdouble if tensor.is_complex() else torch.double)
    )
    numbers = wide.flatten()
    places = (~numbers.isfinite()).nonzero().flatten().tolist()
    bad = list(zip(places, map(kind_of, numbers[places].tolist()), strict=True))
    if not bad:
        return None
    counts = tuple(sum(kind == each for _, kind in bad) for each in range(3))
    by_sample = samples and tensor.dim() and len(tensor) % samples == 0
    rows = {at // (tensor.numel() // samples) for at, _ in bad} if by_sample else ()
    return counts, tuple(bad[:3]), tuple(sorted(rows))


def summary(tally):
    return tally and (tally.counts, tally.first, tally.rows)


def random_tensor(rng, dtype, device):
    shape = [rng.choice([1, 2, 3, 4, 7, 16, 33]) for _ in range(rng.randint(0, 4))]
    if rng.random() < 0.15:
        shape = [rng.choice([2, 4]), rng.randint(5000, 40000)]
    offset = rng.randint(0, 9)
    count = (math.prod(shape) + offset + 9) * (2 if dtype.is_complex else 1)
    values = torch.rand(count, dtype=torch.double) + 1
    spoiled = torch.rand(count) < rng.choice([0, 0, 2 / count, 0.01, 0.3])
    values[spoiled] = torch.tensor([NAN, INF, -INF], dtype=torch.double)[
        torch.randint(3, (count,))
    ][spoiled]
    values[:offset] = values[-9:] = NAN  # a neighbour's, which must not count
    if dtype.is_complex:
        values = torch.view_as_complex(values.view(-1, 2))
    tensor = values.to(dtype).to(device)[offset : offset + math.prod(shape)].view(shape)
    for _ in range(rng.randint(0, 2)):
        dims = tensor.dim()
        changes = [lambda t: t.conj(), lambda t: t[None].expand(2, *t.shape)]
        if dims:
            order, at = rng.sample(range(dims), dims), rng.randrange(dims)
            changes += [
                lambda t, order=order: t.permute(order),
                lambda t: t.movedim(-1, min(1, t.dim() - 1)),  # channels last
                lambda t, at=at: t[(slice(None),) * at + (slice(None, None, 2),)],
                lambda t: t[..., 1:],
            ]
        if tensor.is_complex() and dtype != torch.complex32:
            changes.append(lambda t: t.conj().imag)  # a lazily negated view
        tensor = rng.choice(changes)(tensor)
    return tensor


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_any_format_strides_and_alignment(scanner, dtype, device):
    rng = random.Random(str(dtype))
    torch.manual_seed(0)
    tensors = [random_tensor(rng, dtype, device) for _ in range(130 if device.index == 0 else 40)]
    expected = [by_hand(tensor.cpu(), 2) for tensor in tensors]
    assert any(expected) and not all(expected)
    assert [summary(tally) for tally in scanner.count(tensors, 2)] == expected
    for tensor, wanted in list(zip(tensors, expected, strict=True))[:40]:
        assert summary(scanner.count([tensor], 2)[0]) == wanted
        for tolerated in (0, 0b100):
            alarm = Alarm()
            scanner.watch([tensor], [tolerated], alarm)
            assert alarm.is_raised() == bool(wanted and any(wanted[0][: 2 if tolerated else 3]))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double], ids=str)
def test_the_largest_finite_values_are_finite(scanner, dtype, device):
    info = torch.finfo(dtype)
    values = torch.tensor([info.max, info.max, info.min, info.tiny / 2] * 999, dtype=dtype)
    assert scanner.count([values.abs().to(device), values.to(device)]) == [None, None]


def test_tensors_without_values_have_no_tally(scanner, device):
    tensors = [torch.empty(0, 3, device=device), torch.ones(3, device="meta"), torch.arange(3)]
    assert scanner.count(tensors) == [None] * 3


def test_sparse_and_nested_values_are_read(scanner, device):
    dense = torch.tensor([[0, NAN], [INF, 0]], device=device)
    nested = torch.nested.nested_tensor([dense[0], dense[1, :1]], layout=torch.jagged)
    for tensor in (dense.to_sparse(), dense.to_sparse_csr(), nested):
        assert scanner.count([tensor])[0].counts == (1, 1, 0)
        alarm = Alarm()
        scanner.watch([torch.ones(2, device=device), tensor], [0, 0], alarm)
        assert alarm.is_raised()


def test_a_mask_is_told_from_other_infinities(scanner, device):
    mask = torch.full((5, 5), -INF, device=device).triu(1)
    assert [tally.among_zeros for tally in scanner.count([mask, mask + 1])] == [True, False]


def test_a_watched_list_follows_its_tensors(scanner, device):
    alarm = Alarm()
    for size, spoiled in [(5, None), (5, 150), (5, None), (70_000, 0), (70_000, 199), (5, None)]:
        tensors = [torch.ones(size, device=device) for _ in range(200)]
        if spoiled is not None:
            tensors[spoiled][-1] = NAN
        scanner.watch(tensors, [0] * 200, alarm)
        assert alarm.is_raised() == (spoiled is not None)
        alarm.clear()


def test_a_watched_list_follows_what_is_tolerated(scanner, device):
    alarm, tensors, tolerated = Alarm(), [torch.tensor([-INF], device=device)] * 9, [0b100] * 9
    scanner.watch(tensors, tolerated, alarm)
    assert not alarm.is_raised()
    tolerated[4] = 0
    scanner.watch(tensors, tolerated, alarm)
    assert alarm.is_raised()


def test_channels_last_is_read_as_dense_memory():
    tensor = torch.empty(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert layout_of(tensor.dtype, tensor.shape, tensor.stride()).dense
    assert not layout_of(tensor.dtype, tensor[1:, 1:].shape, tensor.stride()).dense


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.half], ids=str)
def test_beyond_32_bits(scanner, dtype):
    size = 2**32 + 6
    tensor = torch.zeros(size, dtype=dtype, device="cuda")
    tensor[2**31 + 2 : 2**31 + 3].fill_(INF)
    tensor[size - 2 : size - 1].fill_(NAN)
    whole, every_other, turned = scanner.count([tensor, tensor[::2], tensor.view(2, -1).t()])
    assert (whole.counts, whole.first) == ((1, 1, 0), ((2**31 + 2, 1), (size - 2, 0)))
    assert every_other.first == ((2**30 + 1, 1), (size // 2 - 1, 0))
    assert turned.first == ((size - 3, 0), (size - 2, 1))
    assert scanner.count([tensor.fill_(-INF)])[0].counts == (0, 0, size)


@pytest.mark.gpu
def test_a_scan_follows_its_stream_and_does_not_wait(scanner):
    tensor = torch.zeros(1 << 20, device="cuda")
    scanner.count([tensor])
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        tensor.fill_(NAN)
        scanner.start([(tensor, "late")], 0)
    results = scanner.collect()
    assert not results.ready()
    assert [(token, tally.counts) for token, tally in results.wait()] == [("late", (1 << 20, 0, 0))]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float], ids=str)
def test_large_tensors_that_are_mostly_bad_match_the_reference(scanner, dtype):
    torch.manual_seed(0)
    tensor = torch.randn(12, 64, 250, 250, dtype=dtype, device="cuda").sqrt()
    tensor[[0, 5]] = 0
    tensor[1, :40] = 0
    last = tensor.to(memory_format=torch.channels_last)
    views = [tensor, last, last.flatten(2)[1:7], tensor.view(-1, 6).t(), tensor.view(-1)[6:]]
    for samples in (0, 6):
        expected = [summary(Scanner.on_host(view, samples)) for view in views]
        assert [summary(tally) for tally in scanner.count(views, samples)] == expected


@pytest.mark.gpu
def test_many_rows_and_many_results(scanner):
    tensor = torch.zeros(5000, 3, device="cuda")
    tensor[[7, 4321]] = NAN
    assert {tally.rows for tally in scanner.count([tensor] * 3000, 5000)} == {(7, 4321)}


@pytest.mark.gpu
def test_without_cupy_the_error_names_the_extra():
    script = (
        "import sys, torch, opwatch; sys.modules['cupy'] = None\n"
        "with opwatch.Monitor({'plugins': {'nan_check': None}}): torch.ones(2).cuda().exp()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"pip install 'opwatch[cuda{torch.version.cuda.partition('.')[0]}]'" in result.stderr
