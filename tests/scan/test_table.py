"""The kernels over a table of tensors, against plain PyTorch."""

import math
import random

import pytest
import torch

from opwatch.scan.norms import GradientNorms
from opwatch.scan.overwrite import overwrite_if, save
from opwatch.scan.table import MAX_ROWS, TensorTable

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64]


def random_tensor(rng, device):
    """Of any alignment, and sometimes transposed, strided or longer than a chunk."""
    size, offset = rng.choice([0, 1, 3, 17, 1000, 70_001]), rng.randrange(8)
    tensor = torch.randn(2 * size + offset).to(device, rng.choice(DTYPES))[offset:]
    return rng.choice([tensor[:size], tensor.view(2, size).T, tensor[::2]])


@pytest.mark.parametrize("seed", range(6))
def test_norms_and_their_flag(seed, device):
    rng, table = random.Random(seed), TensorTable()
    torch.manual_seed(seed)
    tensors = [random_tensor(rng, device) for _ in range(40)]
    tensors.append(torch.full((5000,), 1e30, device=device))  # its square overflows float32
    for spoil in None, [math.nan, math.inf, -math.inf][seed % 3]:
        if spoil is not None:
            tensors[::2] = [each.clone() if each.is_contiguous() else each for each in tensors[::2]]
            victim = rng.choice([each for each in tensors if each.numel()])
            victim[tuple(rng.choice([0, -1, size // 2]) for size in victim.shape)] = spoil
        norms = GradientNorms(tensors, table.plan(tensors))
        expected = [each.cpu().abs().double().square().sum().sqrt() for each in tensors]
        found = torch.tensor(norms.wait(), dtype=torch.float64)
        torch.testing.assert_close(found, torch.stack(expected), rtol=1e-4, atol=0, equal_nan=True)
        assert bool(norms.any_nonfinite) == (spoil is not None)


@pytest.mark.parametrize("zeroes", [False, True])
def test_tensors_are_overwritten_only_if_the_flag_is_set(zeroes, device):
    rng = random.Random(0)
    targets = [random_tensor(rng, device).contiguous() for _ in range(20)]
    targets += [torch.arange(5, device=device), torch.ones(3, dtype=torch.bool, device=device)]
    before, sources = [each.clone() for each in targets], [each.flip(0) for each in targets]
    given = [] if zeroes else sources
    plan = TensorTable(floats=False).plan(targets, spares=[each.data_ptr() for each in given])
    overwrite_if(torch.zeros((), device=device), plan, given)
    torch.testing.assert_close(targets, before, rtol=0, atol=0)
    overwrite_if(torch.ones((), device=device), plan, given)
    expected = list(map(torch.zeros_like, targets)) if zeroes else sources
    torch.testing.assert_close(targets, expected, rtol=0, atol=0)


def test_more_tensors_than_one_launch_takes_are_saved_and_measured(device):
    rng = random.Random(0)
    tensors = [random_tensor(rng, device).contiguous() for _ in range(20)]
    tensors += [torch.full((3,), float(at), device=device) for at in range(2 * MAX_ROWS)]
    spares = [torch.empty(each.shape, dtype=each.dtype, device=device) for each in tensors]
    addresses = [each.data_ptr() for each in spares]
    save(TensorTable(floats=False).plan(tensors, spares=addresses), spares)
    torch.testing.assert_close(spares, tensors, rtol=0, atol=0)
    table = TensorTable()
    for moved in tensors, spares:
        found = GradientNorms(moved, table.plan(moved)).wait()[20:]
        assert found == pytest.approx([math.sqrt(3) * at for at in range(2 * MAX_ROWS)])
        tensors[-1].zero_()
