"""The stride planner against the offsets that PyTorch gives."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from opwatch.plugin import merged_axes

MEMORY = torch.arange(5**5)


def random_view(seed):
    """A view of `MEMORY`, so that each element is its own offset."""
    pick = random.Random(seed)
    shape = torch.Size(pick.choice([1, 2, 3, 5]) for _ in range(pick.randint(0, 5)))
    x = MEMORY[: shape.numel()].view(shape)
    for _ in range(pick.randint(0, 4) if shape else 0):
        axis = pick.randrange(x.dim())
        x = pick.choice(
            [
                x.transpose(axis, -1),
                x.narrow(axis, 0, -(-x.size(axis) // 2)),
                x.movedim(axis, 0)[::2],
                x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:]),
                x.unfold(axis, min(2, x.size(axis)), 1),
            ]
        )
    return x


@pytest.mark.parametrize("positions", [True, False])
@pytest.mark.parametrize("memory_order", [False, True])
def test_the_axes_reach_each_element_once(memory_order, positions):
    for seed in range(400):
        x = random_view(seed)
        axes = merged_axes(x.shape, x.stride(), memory_order, positions)
        index, offset, position = np.arange(x.numel()), 0, 0
        for axis in axes:
            index, inner = np.divmod(index, axis.size)
            offset, position = offset + inner * axis.stride, position + inner * axis.step
        expected = x.flatten().numpy()
        assert np.array_equal(np.sort(offset), np.sort(expected)), seed
        if positions:
            assert np.array_equal(offset, expected[position]), seed
            assert np.array_equal(np.sort(position), np.arange(x.numel())), seed
        if not memory_order:
            assert np.array_equal(offset, expected), seed
        if not (memory_order and positions):
            assert all(b.stride != a.size * a.stride for a, b in pairwise(axes)), seed


def test_dense_memory_in_any_order_is_one_axis():
    for seed in range(50):
        x = torch.empty(2, 1, 3, 4).permute(random.Random(seed).sample(range(4), 4))
        [axis] = merged_axes(x.shape, x.stride(), memory_order=True, positions=False)
        assert (axis.size, axis.stride) == (24, 1)
