import itertools

import numpy as np
import pytest

from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.cost_planners import padded_loads, plan_packed, plan_padded
from opwatch_plugins.balance.planners import homes, plan_even, plan_fill_empty
from opwatch_plugins.balance.window import plan_window


def random_sizes(rng, ranks=9, most=12):
    count = rng.integers(2, ranks)
    return rng.integers(0, most, count) * (rng.random(count) < 0.7)


def random_costs(rng, count):
    return [
        np.ceil(rng.lognormal(4, 1.2, count)),
        rng.integers(0, 3, count).astype(float),
        rng.random(count) * 10.0 ** rng.integers(-30, 30),
        np.zeros(count),
    ][rng.integers(4)]


def counts(owners, sizes):
    return np.bincount(owners, minlength=len(sizes))


def test_even_differs_by_one_with_the_fewest_moves():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes = random_sizes(rng, ranks=7)
        owners = plan_even(sizes)
        after = counts(owners, sizes)
        assert after.sum() == sizes.sum() and np.ptp(after) <= 1
        fewest = min(np.maximum(sizes - q, 0).sum() for q in set(itertools.permutations(after)))
        assert (owners != homes(sizes)).sum() == fewest


@pytest.mark.parametrize(
    ("sizes", "owners"),
    [
        ([8, 0, 0], "00002211"),
        ([4, 4, 0, 0], "0022 1133"),
        ([8, 8, 8, 0], "00333333 11111111 22222222"),
        ([100, 1], "0" * 100 + "1"),
        ([1, 1, 0], "0 1"),
        ([0, 2, 0], "10"),
    ],
)
def test_fill_empty_gives_paddles_plans(sizes, owners):
    assert plan_fill_empty(np.array(sizes)).tolist() == list(map(int, owners.replace(" ", "")))


def test_fill_empty_fills_every_rank_and_touches_no_other():
    for sizes in map(np.array, itertools.product(range(6), repeat=4)):
        owners = plan_fill_empty(sizes)
        after = counts(owners, sizes)
        assert np.count_nonzero(after) == min(sizes.sum(), 4)
        assert not sizes[owners[owners != homes(sizes)]].any()
        if sizes.sum() >= 4:
            assert (after[sizes == 0] == sizes.sum() // 4).all()


@pytest.mark.parametrize(
    ("plan", "loads"), [(plan_packed, np.bincount), (plan_padded, padded_loads)]
)
def test_cost_plans_leave_no_rank_idle_and_are_never_slower(plan, loads):
    rng = np.random.default_rng(1)
    for _ in range(400):
        sizes = random_sizes(rng)
        costs = random_costs(rng, sizes.sum())
        owners = plan(sizes, costs)
        assert np.array_equal(owners, plan(sizes.copy(), costs.copy()))
        assert len(owners) == sizes.sum() and len(counts(owners, sizes)) == len(sizes)
        assert np.count_nonzero(counts(owners, sizes)) == min(len(sizes), sizes.sum())
        before, after = (loads(o, costs, len(sizes)).max() for o in (homes(sizes), owners))
        assert after <= before * (1 + 1e-5)


@pytest.mark.parametrize(("ranks", "each"), [(2, 32), (3, 32), (8, 16), (64, 64), (1024, 64)])
@pytest.mark.parametrize("shards", ["shuffled", "sorted", "half empty"])
def test_packed_is_within_two_percent_of_the_lower_bound(ranks, each, shards):
    for seed in range(3):
        lengths = np.ceil(np.random.default_rng(seed).lognormal(5.5, 1, ranks * each))
        sizes = np.full(ranks, each)
        if shards == "sorted":
            lengths.sort()
        if shards == "half empty":
            sizes = np.bincount(np.arange(ranks * each) % ranks // 2, minlength=ranks)
        for costs in (lengths, lengths + lengths**2 / 1024):
            slowest = np.bincount(plan_packed(sizes, costs), costs).max()
            assert slowest <= 1.02 * max(costs.sum() / ranks, costs.max())


def test_padded_matches_an_exhaustive_search():
    rng = np.random.default_rng(2)
    every = [np.array(owners) for owners in itertools.product(range(3), repeat=6)]
    for _ in range(20):
        sizes, costs = rng.multinomial(6, [1 / 3] * 3), np.ceil(rng.lognormal(3, 1, 6))
        best = min(padded_loads(owners, costs, 3).max() for owners in every)
        assert padded_loads(plan_padded(sizes, costs), costs, 3).max() <= best * 1.013


@pytest.mark.parametrize("plan", [plan_packed, plan_padded])
def test_even_costs_move_nothing(plan):
    sizes, costs = np.array([2, 4, 1]), np.array([200.0, 200, 100, 100, 100, 101, 400])
    assert np.array_equal(plan(sizes, costs), homes(sizes))


@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "fill_empty"}, {"strategy": "cost"}, {"strategy": "cost", "padded": True}],
)
def test_a_window_uses_each_sample_once_and_weights_it_equally(options):
    rng, config = np.random.default_rng(3), BalanceConfig(length="n", **options)
    for _ in range(150):
        positions, ranks = rng.integers(1, 4), rng.integers(2, 6)
        sizes = rng.integers(0, 4, (positions, ranks)) * (rng.random((positions, ranks)) < 0.6)
        sizes[:, rng.integers(ranks)] += 1
        lengths = rng.integers(1, 30, sizes.sum())
        units = lengths * (rng.random(len(lengths)) < rng.random())
        window = plan_window(config, sizes, lengths, units, divisor=3)

        starts = window.sizes.cumsum() - window.sizes
        cells = [(starts[cell] + window.kept(cell)).tolist() for cell in range(sizes.size)]
        for piece in window.pieces():
            cells[piece.target] += (starts[piece.source] + piece.rows).tolist()
        owned = [s for cell, held in enumerate(cells) if cell not in window.loans for s in held]
        assert sorted(owned) == list(range(sizes.sum()))
        assert all(cells)
        assert all(len(cells[cell]) == 1 and not window.weights[cell] for cell in window.loans)
        if not units.any():
            assert not window.weights.any()
            continue
        per_unit = rng.random(len(units))
        means = [np.average(per_unit[held], weights=units[held]) for held in cells]
        combined = np.dot(means, window.weights) / 3 / ranks
        assert combined == pytest.approx(np.average(per_unit, weights=units), abs=1e-14)
