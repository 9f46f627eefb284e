"""Brings the other ranks' warnings to rank 0 through the run folder, without a collective."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

POLL_S = 1.0
Event = dict[str, Any]


class Peers:
    def __init__(self, folder: Path, attempt: int, from_step: int) -> None:
        self._folder, self._stem = folder, f"warnings-{attempt:03d}"
        self._from_step = from_step  # Earlier ones are those of a plugin that this one replaced.
        self._offsets: dict[Path, int] = {}
        self._polled_at = -POLL_S
        self._recent: deque[tuple[Any, int]] = deque(maxlen=1000)

    def tell(self, event: Event) -> None:
        with suppress(OSError):  # the core has warned of the disk
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / f"{self._stem}-{event['rank']:03d}.jsonl").open("a") as file:
                file.write(json.dumps(event | {"told_at": self._from_step}) + "\n")

    def news(self, at_once: bool) -> Iterator[Event]:
        if not at_once and time.monotonic() < self._polled_at + POLL_S:
            return
        self._polled_at = time.monotonic()
        for path in sorted(self._folder.glob(f"{self._stem}-*.jsonl")):
            with suppress(OSError), path.open("rb") as file:
                start = file.seek(self._offsets.get(path, 0))
                whole, feed, _ = file.read().rpartition(b"\n")
                self._offsets[path] = start + len(whole + feed)
                for line in whole.splitlines():
                    with suppress(ValueError):
                        if (event := json.loads(line)).pop("told_at") >= self._from_step:
                            yield event

    def is_new(self, event: Event) -> bool:
        """What several ranks say counts once."""
        said = [event.get(key) for key in ("event", "step", "message", "samples")]
        if any(said == other and rank != event["rank"] for other, rank in self._recent):
            return False
        self._recent.append((said, event["rank"]))
        return True
