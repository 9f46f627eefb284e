"""Plan one accumulation window: which samples each rank gets in each batch, and at what weight.

A cell is one rank's batch at one position of the window: cell = position * ranks + rank.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.cost_planners import Floats, padded_loads, plan_packed, plan_padded
from opwatch_plugins.balance.planners import Ints, homes, plan_even, plan_fill_empty


@dataclass(frozen=True)
class Piece:
    """Some rows of one cell on their way to another."""

    source: int
    target: int
    rows: Ints


@dataclass(frozen=True)
class Window:
    ranks: int
    sizes: Ints  # by cell, before
    sources: Ints  # by sample
    targets: Ints  # by sample
    loans: dict[int, int]  # the cell that borrows -> the sample
    weights: Floats  # by cell

    def pieces(self, rank: int | None = None) -> list[Piece]:
        """All that moves or is lent, by target and then source; or only what concerns `rank`."""
        moved = np.flatnonzero(self.sources != self.targets)
        samples = np.concatenate([moved, np.fromiter(self.loans.values(), np.int64)])
        targets = np.concatenate([self.targets[moved], np.fromiter(self.loans, np.int64)])
        sources = self.sources[samples]
        if rank is not None:
            mine = (sources % self.ranks == rank) | (targets % self.ranks == rank)
            samples, sources, targets = samples[mine], sources[mine], targets[mine]
        rows = samples - (self.sizes.cumsum() - self.sizes)[sources]
        routes = targets * len(self.sizes) + sources
        order = np.argsort(routes, kind="stable")
        firsts = np.flatnonzero(np.diff(routes[order], prepend=-1))
        groups = np.split(order, firsts[1:]) if len(order) else []
        return [Piece(int(sources[g[0]]), int(targets[g[0]]), rows[g]) for g in groups]

    def kept(self, cell: int) -> Ints:
        start = self.sizes[:cell].sum()
        return np.flatnonzero(self.targets[start : start + self.sizes[cell]] == cell)


def sample_costs(config: BalanceConfig, lengths: Ints) -> Floats:
    length = lengths.astype(np.float64)
    return config.cost.linear * length + config.cost.quadratic * length * length


def cell_costs(config: BalanceConfig, cells: Ints, lengths: Ints, count: int) -> Floats:
    costs = sample_costs(config, lengths)
    if config.padded:
        return padded_loads(cells, costs, count)
    return np.bincount(cells, costs, count).astype(np.float64)


def plan_window(
    config: BalanceConfig, sizes: Ints, lengths: Ints, units: Ints, divisor: int
) -> Window:
    """`sizes` is positions x ranks. `units` is what each sample counts for in the mean loss.

    The loop divides each loss by `divisor`, and the ranks' gradients are averaged.
    """
    ranks, sources = sizes.shape[1], homes(sizes.ravel())
    targets, start = np.empty_like(sources), 0
    for position, stop in enumerate(accumulate(sizes.sum(1).tolist())):
        targets[start:stop] = position * ranks + _plan(config, sizes[position], lengths[start:stop])
        start = stop
    held = np.bincount(targets, units, sizes.size)
    total = held.sum()
    loans: dict[int, int] = {}
    if not held.all():
        if total:
            _vacate(targets, held > 0, ranks)
        idle = np.flatnonzero(np.bincount(targets, minlength=sizes.size) == 0)
        usable = np.flatnonzero(units) if total else np.arange(len(units))
        loans = _lend(idle, usable, sources, lengths, ranks)
    weights = held * (ranks * divisor) / max(total, 1)
    return Window(ranks, sizes.ravel(), sources, targets, loans, weights)


def _lend(idle: Ints, usable: Ints, sources: Ints, lengths: Ints, ranks: int) -> dict[int, int]:
    loans: dict[int, int] = {}
    for position in np.unique(idle // ranks):
        # The shortest sample wastes the least time; one of the same position is preferred.
        near = usable[sources[usable] // ranks == position]
        choices = near if len(near) else usable
        sample = int(choices[lengths[choices].argmin()])
        loans |= dict.fromkeys(idle[idle // ranks == position].tolist(), sample)
    return loans


def _plan(config: BalanceConfig, sizes: Ints, lengths: Ints) -> Ints:
    if config.strategy == "cost":
        return (plan_padded if config.padded else plan_packed)(sizes, sample_costs(config, lengths))
    return plan_even(sizes) if config.strategy == "even" else plan_fill_empty(sizes)


def _vacate(targets: Ints, valid: np.typing.NDArray[np.bool_], ranks: int) -> None:
    """Move the samples of cells without a valid token, whose mean would be NaN, to other cells.

    Those cells can then borrow, and still every sample is in one batch that is not borrowed.
    """
    stranded = np.flatnonzero(~valid[targets])
    positions = targets[stranded] // ranks
    hosts = np.flatnonzero(valid)
    for position in np.unique(positions):
        near = hosts[hosts // ranks == position]
        choices = near if len(near) else hosts
        counts = np.bincount(targets, minlength=len(valid))
        samples = stranded[positions == position]
        emptiest = choices[np.argsort(counts[choices], kind="stable")]
        targets[samples] = np.resize(emptiest, len(samples))
