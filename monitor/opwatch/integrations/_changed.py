"""Gives a trainer the batches that a plugin has made, and applies their weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from opwatch.batches.batch import Batch
from opwatch.errors import ConfigError
from opwatch.integrations._session import Session
from opwatch.integrations._wrapping import wrap

_IGNORED = -100


class ChangedBatches:
    """For Hugging Face's Trainer, which fetches all the batches of a step before it trains."""

    def __init__(self, trainer: Any, session: Session, has_length: bool) -> None:
        self._trainer, self._session, self._has_length = trainer, session, has_length
        self._source: Iterator[Any] | None = None
        self._epoch: Iterator[Batch] = iter(())
        self._window: list[Batch] = []
        self._counts_tokens = False
        self._factor = 1.0
        for name, around in (
            ("get_batch_samples", self._fetch),
            ("_get_num_items_in_batch", self._count),
            ("compute_loss", self._weigh),
        ):
            session.undo.callback(wrap(trainer, name, around))

    def take_up(self, inputs: Any) -> Batch | None:
        """The trainer is about to train on `inputs`."""
        batch = next((each for each in self._window if each.data is inputs), None)
        if batch is None:
            self._factor = 1.0
        elif self._counts_tokens:  # It then divides by all ranks' tokens, which is exact.
            self._factor = float(not batch.borrowed)
        else:  # It divides by the length of a short last window, and the weights expect a full one.
            share = len(self._window) / self._trainer.args.gradient_accumulation_steps
            self._factor = batch.weight * (share if self._trainer.args.world_size > 1 else 1)
        return batch

    def _fetch(self, original: Any, source: Iterator[Any], count: int, *args: Any) -> Any:
        if source is not self._source:
            self._source, self._epoch = source, self._session.changed(source, self._has_length)
        self._window = list(islice(self._epoch, count))
        samples, tokens = original((each.data for each in self._window), count, *args)
        self._counts_tokens = tokens is not None
        if self._counts_tokens and not self._trainer.args.average_tokens_across_devices:
            raise ConfigError(
                "a plugin moves samples between ranks, so each rank's own count of tokens is "
                "no weight for its loss. Set average_tokens_across_devices=True"
            )
        return samples, tokens

    def _count(self, original: Any, samples: list[Any], *args: Any) -> Any:
        """A borrowed batch repeats another rank's sample, whose tokens that rank counts."""
        borrowed = {id(each.data) for each in self._window if each.borrowed}
        return original([_unlabelled(e) if id(e) in borrowed else e for e in samples], *args)

    def _weigh(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        factor, self._factor = self._factor, 1.0  # An evaluation's loss stays as it is.
        loss = original(*args, **kwargs)
        return loss if factor == 1 else loss * factor


def _unlabelled(inputs: Any) -> dict[str, Any]:
    labels = {key for key in ("labels", "shift_labels") if key in inputs}
    return {**inputs, **{key: torch.full_like(inputs[key], _IGNORED) for key in labels}}


class ChangedFetcher:
    """Stands in for Lightning's fetcher for one epoch. `in_hand` is told of each batch.

    Like that one it fetches a batch ahead, since Lightning must know which is the last.
    """

    def __init__(self, fetcher: Any, session: Session, in_hand: Callable[[Batch], None]) -> None:
        self.fetched, self.done = 0, False
        self._fetcher, self._session, self._in_hand = fetcher, session, in_hand
        self._epoch: Iterator[Batch] | None = None
        self._ahead: Batch | None = None

    def __iter__(self) -> ChangedFetcher:
        iter(self._fetcher)
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._epoch is None:
            # Not a `for`, which would start the fetcher anew and lose the batch that it holds.
            source = (item[0] for item in iter(lambda: next(self._fetcher, None), None))
            self._epoch = self._session.changed(source, self._fetcher.length is not None)
            self._ahead = next(self._epoch, None)
        batch, self._ahead = self._ahead, next(self._epoch, None)
        self.done = self._ahead is None
        if batch is None:
            raise StopIteration
        self.fetched += 1
        self._in_hand(batch)
        return batch.data, self.fetched - 1, 0
