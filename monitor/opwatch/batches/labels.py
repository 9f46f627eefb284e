"""Checks `sample_id` and `sample_content` against the batches, long before a finding needs them."""

from __future__ import annotations

from collections.abc import Callable

from structlog.typing import FilteringBoundLogger

from opwatch.batches.batch import Layout
from opwatch.batches.stream import FetchedBatch, Stream
from opwatch.errors import ConfigError


class Labels:
    def __init__(
        self, layout: Layout, log: FilteringBoundLogger, open_streams: Callable[[], list[Stream]]
    ) -> None:
        self._keys, self._log, self._open_streams = layout._label_keys, log, open_streams
        self._seen: set[str] = set()  # the keys that some batch has had
        self._reported: set[str] = set()  # the settings that have had their error or warning

    def register(self, fetched: FetchedBatch) -> None:
        """`fetched` becomes current. It gets back the labels that the loop has popped."""
        batch = fetched.batch
        for key in self._keys.values():
            if key not in batch.fields and key in fetched.labels:
                batch.fields[key] = fetched.labels[key]
            if key in batch.fields:
                self._seen.add(key)

    def excuse(self, setting: str, why: str) -> None:
        """The key is missing through no mistake in the config."""
        if setting not in self._reported:
            self._reported.add(setting)
            key = self._keys[setting]
            message = f"{setting} is {key!r}, which is not in the trainer's batches: {why}"
            self._log.warning("selector_unmatched", selector=f"batch:{key}", message=message)

    def check(self, fetched: FetchedBatch, trains: bool) -> None:
        """`fetched` is part of a step. Only where it surely `trains` can that be an error."""
        batch = fetched.batch
        for setting, key in self._keys.items():
            if setting in self._reported or batch._anonymous:
                continue
            if (why := batch._why_no_items(key)) is None:
                continue
            self._reported.add(setting)
            message = f"{setting} is {key!r}, which {why}"
            if trains and batch.fields and not self._may_exist(key, fetched):
                raise ConfigError(message)
            self._log.warning(
                "selector_unmatched",
                selector=f"batch:{key}",
                message=f"{message}. Batches like this one go without it",
            )

    def _may_exist(self, key: str, fetched: FetchedBatch) -> bool:
        """Whether an earlier batch had `key`, or another loader of the loop may have it."""
        others = [each for each in self._open_streams() if each is not fetched.stream]
        return key in self._seen or any(
            key in stream.waiting[0].batch.fields if stream.waiting else stream.current is None
            for stream in others
            if stream.training is not False
        )
