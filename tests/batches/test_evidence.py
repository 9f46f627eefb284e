"""Long rows are compared by a sample first, which must change no answer."""

import math
import random

import pytest
import torch

from opwatch.batches.evidence import equal_ranks, equal_rows, same_values


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_equal_only_if_every_value_is(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    original = torch.randn(9, 3, 40, 50) * (torch.rand(9, 3, 40, 50) < draw.choice([1, 1e-3]))
    original[2, 0, 0, 0], original[7] = math.nan, original[1]
    order = draw.choices(range(9), k=12)
    given = original[order].to(memory_format=torch.channels_last)
    given[4, draw.randrange(3), draw.randrange(40), draw.randrange(50)] = 99
    expected = [[1, 7] if at in (1, 7) else [at] for at in order]
    expected[4] = []
    assert equal_rows(given, original) == equal_rows(given.flatten(1), original) == expected
    assert not same_values(given, original[order])
    assert same_values(given[5:], original[order][5:])


@pytest.mark.parametrize("density", [1, 1e-3])
def test_normalised_images_are_found_and_other_images_are_not(density):
    torch.manual_seed(0)
    original = torch.rand(6, 3, 40, 50) * (torch.rand(6, 3, 40, 50) < density)
    order = [3, 0, 5, 1, 4, 2]
    assert equal_ranks((2 * original.double())[order] - 1, original) == [[at] for at in order]
    assert not all(equal_ranks(torch.rand_like(original), original))
