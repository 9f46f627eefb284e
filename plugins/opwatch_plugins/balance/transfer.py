"""Carry out a window's plan: the exchange of packed data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from opwatch.plugin import Batch, Layout
from opwatch_plugins.balance.link import Link
from opwatch_plugins.balance.messages import read_pieces, write_pieces
from opwatch_plugins.balance.offer import BYTES, Offer
from opwatch_plugins.balance.packing import ALIGNMENT
from opwatch_plugins.balance.planners import Ints
from opwatch_plugins.balance.window import Piece, Window


def find_obstacle(
    offers: Sequence[Offer], cells: Iterable[int], names: Sequence[int]
) -> str | None:
    """Why the samples of these cells cannot all move and be joined, if they cannot."""
    first: tuple[int, dict[str, str]] | None = None
    for cell in cells:
        offer, rank = offers[cell], names[cell % len(names)]
        if offer.obstacle is not None:
            return f"on rank {rank}, {offer.obstacle}"
        if offer.forms is None:
            continue
        first = first or (rank, offer.forms)
        if offer.forms != first[1]:
            key = next(k for k in first[1] | offer.forms if first[1].get(k) != offer.forms.get(k))
            return (
                f"the field {key!r} is {first[1].get(key, 'missing')} on rank {first[0]}, but "
                f"{offer.forms.get(key, 'missing')} on rank {rank}. A field whose width varies "
                "needs a value in balance's `pad`."
            )
    return None


def find_blocking_obstacle(
    window: Window, offers: Sequence[Offer], names: Sequence[int]
) -> str | None:
    """The same, but only among the cells whose samples this plan brings together."""
    staying = set(window.targets[window.sources == window.targets].tolist())
    meeting = defaultdict(list)
    for piece in window.pieces():
        meeting[piece.target].append(piece.source)
    for target, sources in meeting.items():
        if found := find_obstacle(offers, [target] * (target in staying) + sources, names):
            return found
    return None


def find_stale_constant(offers: Sequence[Offer]) -> str | None:
    """A field such as `max_length`, which describes a batch that no longer exists after a move."""
    seen: dict[str, int] = {}
    constants = (item for offer in offers for item in offer.constants.items())
    return next((key for key, crc in constants if seen.setdefault(key, crc) != crc), None)


def bytes_moved(window: Window, offers: Sequence[Offer], samples: Ints) -> Ints:
    """By cell, the bytes of samples that other ranks send to it. Headers are not counted."""
    sizes = samples[:, BYTES].sum(1)
    crossing = window.sources % window.ranks != window.targets % window.ranks
    total = np.bincount(window.targets[crossing], sizes[crossing], len(offers)).astype(np.int64)
    for cell, sample in window.loans.items():
        total[cell] += sizes[sample] * ((window.sources[sample] - cell) % window.ranks != 0)
    return total


@dataclass(frozen=True)
class Courier:
    link: Link
    loop: int
    layout: Layout
    find_gpu: Callable[[], torch.device]

    def deliver(
        self, window: Window, offers: Sequence[Offer], own: Sequence[Batch | None]
    ) -> dict[int, list[Batch]]:
        """The pieces that this rank's cells get, by cell. Every rank must call it."""
        rank, ranks = self.link.rank, self.link.size

        def cut(piece: Piece) -> Batch:
            batch = own[piece.source // ranks]
            assert batch is not None
            return batch.take(piece.rows)

        mine = window.pieces(rank)
        local = [p for p in mine if p.source % ranks == p.target % ranks]
        leaving = sorted(
            (p for p in mine if p.target % ranks != rank), key=lambda p: p.target % ranks
        )
        coming = sorted(
            (p for p in mine if p.source % ranks != rank), key=lambda p: p.source % ranks
        )
        out, sending = self._spaces(offers, leaving, [p.target for p in leaving])
        into, receiving = self._spaces(offers, coming, [p.source for p in coming])

        # All ranks enter the GPU exchange or none does, so the test is one that all can make.
        gpu = self.find_gpu() if any(offer.fixed_bytes[1] for offer in offers) else None
        host = torch.zeros(sum(sending[0]), dtype=torch.uint8, device="cpu")
        device = None if gpu is None else self.link.buffer(sum(sending[1]), gpu)
        write_pieces([cut(piece) for piece in leaving], out, (host, device))
        host = self.link.swap(host, sending[0], receiving[0], self.loop)
        if device is not None:
            device = self.link.swap(device, sending[1], receiving[1], self.loop)
        received = read_pieces(into, (host, device), self.layout, gpu)

        by_cell = defaultdict(list)
        for piece, batch in zip(local + coming, [*map(cut, local), *received], strict=True):
            by_cell[piece.target].append(batch)
        return by_cell

    def _spaces(
        self, offers: Sequence[Offer], pieces: Sequence[Piece], peers: Sequence[int]
    ) -> tuple[Ints, list[list[int]]]:
        """The host and GPU bytes of each piece, and their sums for each peer."""
        bounds = [offers[piece.source].bytes_for(piece.rows) for piece in pieces]
        spaces = -(-np.array(bounds, dtype=np.int64).reshape(-1, 2) // ALIGNMENT) * ALIGNMENT
        totals = np.zeros((self.link.size, 2), dtype=np.int64)
        np.add.at(totals, np.array(peers, dtype=np.int64) % self.link.size, spaces)
        return spaces, totals.T.tolist()
