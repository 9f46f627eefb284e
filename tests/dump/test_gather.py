"""The gather kernel, its layout and its reference against plain indexing."""

import random

import numpy as np
import pytest
import torch

from opwatch import OpwatchError
from opwatch.gpu.budget import Budget
from opwatch_plugins.dump import gather

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint16, torch.float8_e5m2]


def random_case(seed, device):
    pick = random.Random(seed)
    dtype = pick.choice(DTYPES)
    shape = torch.Size(pick.choice([1, 2, 5, 16, 32]) for _ in range(pick.randint(1, 4)))
    skip = pick.choice([0, 0, 1])
    noise = bytearray(pick.randbytes((shape.numel() + skip) * dtype.itemsize))
    x = torch.frombuffer(noise, dtype=torch.uint8).clone().to(device).view(dtype)[skip:].view(shape)
    for _ in range(pick.randint(0, 3)):
        axis = pick.randrange(x.dim())
        x = pick.choice(
            [
                x.transpose(axis, -1),
                x.narrow(axis, x.size(axis) // 2, -(-x.size(axis) // 2)),
                x.movedim(axis, 0)[::2],
                x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:]),
            ]
        )
    return x, np.array(sorted(pick.sample(range(len(x)), pick.randint(1, len(x)))))


def bits(tensor):
    signed = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.view(signed).cpu().numpy()


def test_a_snapshot_holds_the_bits_of_the_chosen_rows(device):
    copier = gather.Copier(Budget().empty)
    for seed in range(200):
        x, rows = random_case(seed, device)
        some, whole = copier.snapshot(x, rows), copier.snapshot(x)
        copier.release(wait=True)
        assert np.array_equal(bits(some.wait()), bits(x)[rows]), seed
        assert np.array_equal(bits(whole.wait()), bits(x)), seed


def test_the_kernels_layout_addresses_the_chosen_rows():
    for seed in range(200):
        x, rows = random_case(seed, "cpu")
        unit, layout = gather.layout_of(x)
        expected = np.ascontiguousarray(bits(x)[rows]).reshape(-1).view(np.uint8)
        index, offset = np.arange(len(expected) // unit), 0
        for dim in layout.dim[: layout.dims]:
            index, inner = np.divmod(index, dim.size)
            offset = offset + inner * dim.stride
        start = (offset + rows[index] * layout.row_stride) * unit + x.storage_offset() * x.itemsize
        memory = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy()
        assert np.array_equal(memory[start[:, None] + np.arange(unit)].reshape(-1), expected), seed


@pytest.mark.gpu
def test_a_snapshot_neither_waits_nor_sees_later_changes():
    copier, x = gather.Copier(Budget().empty), torch.zeros(8, 1 << 20, device="cuda")
    copier.snapshot(x, np.array([0])).wait().numpy()
    snapshots = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                x += 1
                snapshots.append(copier.snapshot(x, np.array([1, 6])))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [set(np.unique(s.wait().numpy())) for s in snapshots] == [{n} for n in range(1, 21)]


@pytest.mark.gpu
def test_the_memory_cap_holds():
    copier = gather.Copier(Budget(megabytes=1).empty)
    x = torch.arange(4 * 200_000, device="cuda", dtype=torch.float32).view(4, -1)
    for row in range(4):  # each fits only once the one before has left
        assert copier.snapshot(x, np.array([row])).wait().numpy()[0, 0] == row * 200_000
    assert np.array_equal(copier.snapshot(x.T).wait().numpy(), x.T.cpu().numpy())
    with pytest.raises(OpwatchError, match=r"device\.memory_mb"):
        copier.snapshot(x, np.array([0, 1]))


@pytest.mark.gpu
def test_many_axes_and_offsets_past_2_to_the_32():
    copier = gather.Copier(Budget().empty)
    x = torch.randn([3] * 11, device="cuda")[(slice(2),) * 11]
    assert np.array_equal(copier.snapshot(x, np.array([1])).wait().numpy(), x[1:].cpu().numpy())
    x = torch.empty(2**20 + 2, 4097, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    assert (copier.snapshot(x, np.array([len(x) - 1])).wait().numpy() == 7).all()
