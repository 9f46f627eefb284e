"""One balanced `batches()` loop: window by window, announce, plan, transfer and hand over."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch

from opwatch import OpwatchError
from opwatch.plugin import Batch, Context
from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.link import ONE_RANK_HINT, Link, left_early
from opwatch_plugins.balance.offer import (
    LENGTH,
    NOTHING,
    UNITS,
    Offer,
    make_offer,
    read_announcement,
    write_announcement,
)
from opwatch_plugins.balance.padding import join_padded, trim
from opwatch_plugins.balance.planners import Ints
from opwatch_plugins.balance.transfer import (
    Courier,
    bytes_moved,
    find_blocking_obstacle,
    find_obstacle,
    find_stale_constant,
)
from opwatch_plugins.balance.window import Window, cell_costs, plan_window

_LONGEST_ERROR = 2000  # characters of one rank's error that the others are told


class Loop:
    def __init__(
        self,
        config: BalanceConfig,
        context: Context,
        link: Link,
        number: int,
        training: bool | None,
        warn: Callable[[str, str], None],
    ) -> None:
        self._config, self._context, self._link, self._warn = config, context, link, warn
        self._number, self._training = number, training
        self._span = 1 if training is False else config.accumulation
        self._courier = Courier(link, number, context.layout, self._find_gpu)
        self._gpu: torch.device | None = None
        options = zlib.crc32(config.model_dump_json(exclude={"timeout"}).encode())
        self._head = {"loop": [number, training is False], "options": options}

    def run(self, batches: Iterator[Batch]) -> Iterator[list[Batch]]:
        """This rank's weighted batches, a window at a time, until every rank has run out."""
        more = True
        while more:
            own: list[Batch | None] = []
            offers: list[Offer] = []
            # A second round is needed only after a position at which every rank's batch is empty.
            while more and len(own) < self._span:
                more = self._announce(batches, own, offers)
            if own:
                ready = self._balance(own, offers)
                own.clear()
                yield ready

    def _announce(
        self, batches: Iterator[Batch], own: list[Batch | None], offers: list[Offer]
    ) -> bool:
        """Fetch the rest of the window, and add it to `own` and `offers`. False at the end."""
        wanted = self._span - len(own)
        try:
            fetched = list(islice(batches, wanted))
        except Exception as error:
            self._share_error(f"its loader raised {type(error).__name__}: {error}")
            raise
        try:
            mine = [make_offer(self._config, batch) for batch in fetched]
        except OpwatchError as error:
            self._share_error(str(error))
            raise OpwatchError(self._blame(self._link.rank, str(error))) from None
        table = self._exchange(mine)
        longest = max(map(len, table))
        for position in range(longest):
            row = [theirs[position] if position < len(theirs) else NOTHING for theirs in table]
            if any(len(offer.samples) for offer in row):
                own.append(fetched[position] if position < len(fetched) else None)
                offers += row
        return longest == wanted

    def _share_error(self, text: str) -> None:
        head = {**self._head, "error": text[:_LONGEST_ERROR]}
        try:
            self._link.gather(write_announcement(head, []), self._number)
        except OpwatchError:
            return  # this rank's own error says more than another's absence

    def _blame(self, rank: int, text: str) -> str:
        return f"balance: on rank {self._link.names[rank]}, {text}"

    def _exchange(self, mine: list[Offer]) -> list[list[Offer]]:
        gathered = self._link.gather(write_announcement(self._head, mine), self._number)
        heads, table = zip(*map(read_announcement, gathered), strict=True)
        for rank, head in enumerate(heads):
            if "error" in head:
                raise OpwatchError(self._blame(rank, head["error"]))
            if head["options"] != self._head["options"]:
                raise OpwatchError(self._blame(rank, "its options differ from this rank's"))
            if head["loop"] != self._head["loop"]:
                if departure := self._link.attendance.departure(self._number):
                    raise OpwatchError(left_early(departure.rank))
                why = "All ranks must enter and leave the same loops together."
                text = f"another batches() loop is running. {why} {ONE_RANK_HINT}"
                raise OpwatchError(self._blame(rank, text))
        return list(table)

    def _balance(self, own: list[Batch | None], offers: list[Offer]) -> list[Batch]:
        rank, ranks = self._link.rank, self._link.size
        samples = np.concatenate([offer.samples for offer in offers])
        sizes = np.array([len(offer.samples) for offer in offers]).reshape(-1, ranks)
        lengths = samples[:, LENGTH]
        window = plan_window(self._config, sizes, lengths, samples[:, UNITS], self._span)
        moving = bool(window.loans) or bool((window.sources != window.targets).any())
        self._check(window, offers, moving)
        if rank == 0:
            self._log(window, offers, samples)
        if moving and self._gpu is None:
            values = (v for batch in own if batch is not None for v in batch.fields.values())
            self._gpu = next((v.device for v in values if getattr(v, "is_cuda", False)), None)
        arrived = self._courier.deliver(window, offers, own) if moving else {}
        ready = []
        for position, batch in enumerate(own):
            cell = position * ranks + rank
            pieces = arrived.get(cell, [])
            if batch is not None and len(kept := window.kept(cell)):
                pieces.insert(0, batch if len(kept) == window.sizes[cell] else batch.take(kept))
            result = join_padded(self._config, pieces)
            if self._config.padded:
                held = [window.loans[cell]] if cell in window.loans else window.targets == cell
                result = trim(self._config, result, int(lengths[held].max()))
            result.borrowed, result.weight = cell in window.loans, float(window.weights[cell])
            result.ends_window = position == len(own) - 1
            ready.append(result)
        return ready

    def _check(self, window: Window, offers: list[Offer], moving: bool) -> None:
        """Every rank has the same facts here, so all raise or none does."""
        if not window.weights.any():
            text = "no rank has a valid token in this step, so loss_weight is 0 on all of them"
            self._warn("balance_no_tokens", text)
        if moving and (key := find_stale_constant(offers)) is not None:
            self._warn(
                "balance_constant",
                f"the field {key!r} differs between ranks but has no entry for each sample, so it "
                "is not updated when samples move. Compute it in the loop instead",
            )
        names = self._link.names
        if (obstacle := find_obstacle(offers, range(len(offers)), names)) is None:
            return
        if moving and (blocking := find_blocking_obstacle(window, offers, names)):
            raise OpwatchError(f"balance: samples must move, but {blocking}")
        self._warn("balance_obstacle", f"samples cannot move should they have to: {obstacle}")

    def _log(self, window: Window, offers: list[Offer], samples: Ints) -> None:
        ranks, cells, lengths = self._link.size, len(offers), samples[:, LENGTH]
        crossing = window.targets[window.sources != window.targets]
        tables = {
            "sizes_before": window.sizes,
            "sizes_after": np.bincount(window.targets, minlength=cells),
            "costs_before": cell_costs(self._config, window.sources, lengths, cells),
            "costs_after": cell_costs(self._config, window.targets, lengths, cells),
            "weights": window.weights,
        }
        moved = payload = np.bincount(crossing, minlength=cells)
        if len(crossing) or window.loans:
            payload = bytes_moved(window, offers, samples)
        for first in range(0, cells, ranks):
            row = slice(first, first + ranks)
            borrowers = [cell - first for cell in window.loans if first <= cell < row.stop]
            self._context.log.info(
                "balance",
                strategy=self._config.strategy,
                training=self._training is not False,
                position=first // ranks,
                ranks=self._link.names,
                **{name: table[row].tolist() for name, table in tables.items()},
                borrowed=[self._link.names[rank] for rank in borrowers],
                samples_moved=int(moved[row].sum()),
                bytes_moved=int(payload[row].sum()),
            )

    def _find_gpu(self) -> torch.device:
        """Where received CUDA tensors go, on a rank that may never have had a batch."""
        if self._gpu is None:
            weights = (w for model in self._context.models for w in model.parameters())
            self._gpu = next((w.device for w in weights if w.is_cuda), None)
        return self._gpu or torch.device("cuda", torch.cuda.current_device())
