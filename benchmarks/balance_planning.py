"""Time the planners, and compare the slowest rank's cost with its lower bound.

python benchmarks/balance_planning.py
"""

import hashlib
import multiprocessing
import statistics
import time

import numpy as np

from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.window import cell_costs, plan_window, sample_costs

COST = {"strategy": "cost", "length": "length"}
STRATEGIES = {
    "even": {"length": "length"},
    "fill_empty": {"strategy": "fill_empty", "length": "length"},
    "cost, L": COST,
    "cost, L + L^2/1024": {**COST, "cost": {"quadratic": 1 / 1024}},
    "cost, padded": {**COST, "padded": True},
}
SHARDS = ("shuffled", "sorted by length", "half the ranks empty")


def draw(ranks, each, shards, seed):
    """Log-normal lengths with a median of 245 tokens, cut off at 8,192."""
    lengths = np.random.default_rng(seed).lognormal(5.5, 1, ranks * each).clip(1, 8192)
    sizes = np.full(ranks, each)
    if shards == "sorted by length":
        lengths.sort()
    if shards == "half the ranks empty":
        sizes[::2], sizes[1::2] = 0, 2 * each
    return sizes[None], lengths.astype(np.int64)


def plan(config, sizes, lengths):
    """All that one rank computes between the two exchanges."""
    window = plan_window(config, sizes, lengths, np.ones_like(lengths), 1)
    window.pieces(rank=0)
    return window


def digest(_):
    plans = (
        plan(BalanceConfig(**options), *draw(1024, 64, shards, 0)).targets.tobytes()
        for options in STRATEGIES.values()
        for shards in SHARDS
    )
    return hashlib.sha256(b"".join(plans)).hexdigest()


def time_planning():
    print("1,024 ranks of 64 samples: median ms of 9 draws |", " | ".join(SHARDS))
    for name, options in STRATEGIES.items():
        config, medians = BalanceConfig(**options), []
        for shards in SHARDS:
            times = []
            for seed in range(9):
                drawn = draw(1024, 64, shards, seed)
                start = time.perf_counter()
                plan(config, *drawn)
                times.append(time.perf_counter() - start)
            medians.append(f"{statistics.median(times) * 1e3:6.1f}")
        print(f"  {name:20}", *medians)
    with multiprocessing.Pool(3) as pool:
        print("  the same plans in 3 processes:", len(set(pool.map(digest, range(3), 1))) == 1)


def compare_with_bound():
    print("slowest rank / lower bound, over 20 draws of each kind of shard")
    for name in ("cost, L", "cost, L + L^2/1024"):
        config = BalanceConfig(**STRATEGIES[name])
        for ranks, each in [(2, 64), (8, 8), (8, 64), (64, 64), (1024, 64)]:
            before, after, moved = [], [], []
            for shards, seed in ((shards, seed) for shards in SHARDS for seed in range(20)):
                sizes, lengths = draw(ranks, each, shards, seed)
                window, costs = plan(config, sizes, lengths), sample_costs(config, lengths)
                bound = max(costs.sum() / ranks, costs.max())
                after.append(cell_costs(config, window.targets, lengths, ranks).max() / bound)
                if shards == "shuffled":
                    before.append(cell_costs(config, window.sources, lengths, ranks).max() / bound)
                    moved.append(np.mean(window.sources != window.targets))
            print(
                f"  {name:20}{ranks:5} x {each:2}: mean {np.mean(after):.4f}, worst "
                f"{max(after):.4f}; shuffled shards: {np.mean(before):.2f} unbalanced, "
                f"{np.mean(moved):.0%} of the samples move"
            )


if __name__ == "__main__":
    time_planning()
    compare_with_bound()
