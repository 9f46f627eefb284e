"""Checks `sample_id` and `sample_content` against the batches, long before a finding needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwatch.batches.stream import Handed
from opwatch.errors import ConfigError

if TYPE_CHECKING:
    from opwatch.steps.tracker import Tracker


class Labels:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._keys = tracker.layout._label_keys
        self._seen: set[str] = set()  # the keys that some batch has had
        self._told: set[str] = set()  # the settings that have had their error or warning

    def meet(self, handed: Handed) -> None:
        """`handed` becomes current."""
        batch = handed.batch
        for key in self._keys.values():
            if key not in batch.fields and key in handed.labels:
                batch.fields[key] = handed.labels[key]
            if key in batch.fields:
                self._seen.add(key)

    def check(self, handed: Handed, trains: bool) -> None:
        """`handed` is part of a step. Only where it surely `trains` can that be an error."""
        batch = handed.batch
        for setting, key in self._keys.items():
            if setting in self._told or batch._anonymous:
                continue
            if (why := batch._why_no_items(key)) is None:
                continue
            self._told.add(setting)
            message = f"{setting} is {key!r}, which {why}"
            if trains and batch.fields and not self._may_exist(key, handed):
                raise ConfigError(message)
            self._tracker.log.warning(
                "selector_unmatched",
                selector=f"batch:{key}",
                message=f"{message}. Batches like this one go without it",
            )

    def _may_exist(self, key: str, handed: Handed) -> bool:
        """Whether an earlier batch had `key`, or another loader of the loop may have it."""
        others = [s for s in self._tracker.feed.open_streams() if s is not handed.stream]
        return key in self._seen or any(
            key in stream.waiting[0].batch.fields if stream.waiting else stream.current is None
            for stream in others
            if stream.training is not False
        )
