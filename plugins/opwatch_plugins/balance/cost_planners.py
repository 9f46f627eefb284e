"""Planners that lower the cost of the slowest rank.

They work in integers and sort only distinct keys, so that every processor finds the same plan.
"""

from __future__ import annotations

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from opwatch_plugins.balance.planners import Ints, homes

Floats = NDArray[np.float64]

TOLERANCE = 0.01  # this close to the best possible, a move costs more than it gains
_COST_BITS = 24
_SHEDDING_ROUNDS = 6
_TRADING_ROUNDS = 48
_TRADING_SAMPLES = 300_000  # looked at in all rounds together, which bounds the time


def plan_packed(sizes: Ints, costs: Floats) -> Ints:
    """For ranks that pay the sum of their samples' costs. Most samples stay where they are."""
    ranks, owners = len(sizes), homes(sizes)
    if not costs.any():
        return _fill_idle(owners, ranks)
    units = _integers(costs)
    bound = max(-(-int(units.sum()) // ranks), int(units.max()))
    goal = bound + int(bound * TOLERANCE)
    loads = _loads(owners, units, ranks)
    if loads.max() <= goal:
        return _fill_idle(owners, ranks)
    trial, trial_loads = owners, loads
    for _ in range(_SHEDDING_ROUNDS):
        if loads.max() <= goal:
            break
        trial, trial_loads = _level(trial.copy(), units, trial_loads, (bound + goal) // 2, goal)
        if trial_loads.max() < loads.max():
            owners, loads = trial, trial_loads
    return _fill_idle(_trade(owners, units, loads, goal), ranks)


def plan_padded(sizes: Ints, costs: Floats) -> Ints:
    """For ranks that pay their longest sample's cost for every sample: like lengths go together."""
    ranks, owners = len(sizes), homes(sizes)
    if not costs.any():
        return _fill_idle(owners, ranks)
    units = np.maximum(_integers(costs), 1)
    present = int(padded_loads(owners, units, ranks).max())
    low, high = max(int(units.max()), int(units.sum()) // ranks), present
    if present <= low + int(low * TOLERANCE):
        return _fill_idle(owners, ranks)
    order = _order(-units)
    falling = units[order].data  # indexed as fast as a list, without building one
    while low < high - high // 500:
        middle = min((low + high) // 2, low + low // 8)  # the answer is usually near `low`
        if _cuts(falling, middle, ranks)[-1] >= len(falling):
            high = middle
        else:
            low = middle + 1
    if present <= high + int(high * TOLERANCE):
        return _fill_idle(owners, ranks)
    groups = np.empty_like(owners)
    groups[order] = homes(np.diff(np.minimum(_cuts(falling, high, ranks), len(falling))))
    return _fill_idle(_seat(groups, owners, ranks)[groups], ranks)


def padded_loads(owners: Ints, costs: Ints | Floats, ranks: int) -> Floats:
    longest = np.zeros(ranks, dtype=costs.dtype)
    np.maximum.at(longest, owners, costs)
    return longest.astype(np.float64) * np.bincount(owners, minlength=ranks)


def _integers(costs: Floats) -> Ints:
    """Scaled by a power of two, which keeps whole numbers exact."""
    exponent = math.frexp(costs.max())[1]
    return np.rint(np.ldexp(costs, _COST_BITS - exponent)).astype(np.int64)


def _order(keys: Ints) -> Ints:
    """A stable argsort, several times faster than NumPy's. Keys take at most 42 bits."""
    bits = len(keys).bit_length()
    if bits > 21:
        return np.argsort(keys, kind="stable")
    numbered: Ints = (keys << bits) | np.arange(len(keys))
    return np.sort(numbered) & ((1 << bits) - 1)


def _loads(owners: Ints, units: Ints, ranks: int) -> Ints:
    return np.bincount(owners, units, ranks).astype(np.int64)  # exact below 2**53


def _shelves(owners: Ints, units: Ints, wanted: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """The samples of the wanted ranks by rank and then cost, and keys to search them with."""
    samples = np.flatnonzero(wanted[owners])
    keys = _key(owners[samples], units[samples])
    order = _order(keys)
    return samples[order], keys[order]


def _key(ranks: Ints, units: Ints) -> Ints:
    keys: Ints = (ranks << (_COST_BITS + 1)) + np.minimum(units, 1 << _COST_BITS)
    return keys


def _level(owners: Ints, units: Ints, loads: Ints, aim: int, goal: int) -> tuple[Ints, Ints]:
    """Ranks above `goal` shed down to `aim`. One that this overloads sheds in the next round."""
    ranks = len(loads)
    shed = _shed(owners, units, np.where(loads > goal, loads - aim, 0))
    loads = loads - _loads(owners[shed], units[shed], ranks)
    if (stuck := loads > goal).any():
        # These hold only large samples. One each goes to a rank with many, which can make change.
        kept = np.where(stuck[owners], units, 0)
        kept[shed] = 0
        samples = np.flatnonzero(kept)
        samples = samples[_order(units[samples])]
        givers, firsts = np.unique(owners[samples], return_index=True)
        hosts = np.argsort(-np.bincount(owners, minlength=ranks), kind="stable")[: len(givers)]
        loads[givers] -= units[samples[firsts]]
        loads[hosts] += units[samples[firsts]]
        owners[samples[firsts]] = hosts
    owners[shed] = _place(units[shed], loads)
    return owners, loads + _loads(owners[shed], units[shed], ranks)


def _shed(owners: Ints, units: Ints, excess: Ints) -> Ints:
    """The samples that pay each rank's excess, largest first, picked as one makes change."""
    samples, keys = _shelves(owners, units, excess > 0)
    totals = np.concatenate([[0], units[samples].cumsum()])
    ranks = np.flatnonzero(excess)
    owed, tops = excess[ranks], np.full(len(ranks), len(samples))
    floors = keys.searchsorted(_key(ranks, np.ones_like(ranks)))  # free samples pay nothing
    edges = np.zeros(len(samples) + 1, dtype=np.int64)
    while len(ranks):
        # Take the longest run that fits, downwards from the largest sample that does.
        stops = np.minimum(tops, keys.searchsorted(_key(ranks, owed), side="right"))
        going = stops > floors
        ranks, owed, stops, floors = ranks[going], owed[going], stops[going], floors[going]
        tops = np.maximum(floors, totals.searchsorted(totals[stops] - owed))
        owed -= totals[stops] - totals[tops]
        edges[tops] += 1
        edges[stops] -= 1
    shed = samples[edges.cumsum()[:-1] > 0]
    return shed[_order(-units[shed])]


def _place(units: Ints, loads: Ints) -> list[int]:
    """Give each sample in turn to the rank with the least load."""
    ranks = len(loads)
    heap = sorted(load * ranks + rank for rank, load in enumerate(loads.tolist()))
    replace = heapq.heapreplace
    return [replace(heap, heap[0] + step) % ranks for step in (units * ranks).tolist()]


def _trade(owners: Ints, units: Ints, loads: Ints, goal: int) -> Ints:
    """Pair heavy ranks with light ones, and let each pair make its best move or swap."""
    ranks, slowest = len(loads), loads.max()
    traded, loads = owners.copy(), loads.copy()
    budget, fruitless = _TRADING_SAMPLES, 0
    for turn in range(_TRADING_ROUNDS):
        pairs = min(int((loads > goal).sum()), ranks // 2)
        if not pairs or budget < 0 or fruitless >= ranks - pairs:
            break
        order = np.argsort(loads, kind="stable")
        heavy = order[::-1][:pairs]
        light = np.roll(order[: min(pairs + fruitless, ranks - pairs)], -fruitless)[:pairs]
        partners = np.full(ranks, -1)
        partners[light] = np.roll(heavy, turn)
        partners[partners[light]] = light
        samples, keys = _shelves(traded, units, partners >= 0)
        budget -= len(samples) + len(owners) // 8
        gives, takes = _best_trades(samples, keys, traded, units, loads, partners)
        fruitless = 0 if len(gives) else fruitless + 1
        givers = traded[gives]
        traded[gives] = partners[givers]
        traded[takes[takes >= 0]] = givers[takes >= 0]
        amounts = units[gives] - np.where(takes >= 0, units[takes], 0)
        loads[givers] -= amounts
        loads[partners[givers]] += amounts
    return traded if loads.max() < slowest else owners


def _best_trades(
    samples: Ints, keys: Ints, owners: Ints, units: Ints, loads: Ints, partners: Ints
) -> tuple[Ints, Ints]:
    """For each pair that can gain: the sample given, and the one taken back or -1."""
    gaps = (loads - loads[partners])[owners[samples]]
    gives, gaps = samples[gaps > 0], gaps[gaps > 0]
    others = partners[owners[gives]]
    near = keys.searchsorted(_key(others, np.maximum(units[gives] - gaps // 2, 0)))
    takes, misses = np.full(len(gives), -1), np.abs(gaps - 2 * units[gives])
    for position in (near - 1, near):
        swap = samples[position.clip(0, len(samples) - 1)]
        miss = np.abs(gaps - 2 * (units[gives] - units[swap]))
        better = (owners[swap] == others) & (miss < misses)
        takes, misses = np.where(better, swap, takes), np.where(better, miss, misses)
    least = np.full(len(loads), np.iinfo(np.int64).max)
    np.minimum.at(least, others, misses)
    best = np.flatnonzero((misses < gaps) & (misses == least[others]))
    best = best[np.unique(others[best], return_index=True)[1]]
    return gives[best], takes[best]


def _cuts(falling: memoryview, limit: int, ranks: int) -> list[int]:
    """Where each rank's run of the sorted samples starts, if each takes all that `limit` allows."""
    cuts, start, total = [0], 0, len(falling)
    for _ in range(ranks):
        start += limit // falling[start]
        cuts.append(start)
        if start >= total:
            break
    return cuts


def _seat(groups: Ints, owners: Ints, ranks: int) -> Ints:
    """A rank for each group, if possible the one that already holds most of it."""
    pairs, overlaps = np.unique(groups * ranks + owners, return_counts=True)
    seats, free = [-1] * ranks, set(range(ranks))
    for pair in pairs[_order(-overlaps)[: 4 * ranks]].tolist():
        group, rank = divmod(pair, ranks)
        if seats[group] < 0 and rank in free:
            seats[group] = rank
            free.remove(rank)
    rest = iter(sorted(free))
    return np.array([seat if seat >= 0 else next(rest) for seat in seats])


def _fill_idle(owners: Ints, ranks: int) -> Ints:
    """Give a sample to each rank without one, from the fullest. No rank gets slower than it was."""
    counts = np.bincount(owners, minlength=ranks)
    idle = np.flatnonzero(counts == 0)
    if len(idle):
        order = _order(owners)
        depths = np.arange(len(owners)) - (counts.cumsum() - counts)[owners[order]]
        spare = order[_order(-depths)[: min(len(idle), int((depths > 0).sum()))]]
        owners[spare] = idle[: len(spare)]
    return owners
