"""Lets a rank learn, before it waits for the others, that one of them has dropped a plugin."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

import torch.distributed as dist

from opwatch import _torch

_POLL_S = 0.0005


class RollCall:
    """Works through the job's store, since a rank that has gone on enters no collective of ours.

    `run` gives a name that is the same on all ranks, and new for each monitor.
    """

    def __init__(self, run: Callable[[], str]) -> None:
        self._run = run
        self._calls: Counter[str] = Counter()

    def excuse(self, plugin: str) -> None:
        """This rank answers no further call for `plugin`."""
        _torch.default_store().set(f"opwatch/{self._run()}/{plugin}/dropped", "")

    def all_present(self, plugin: str, ranks: list[int]) -> bool:
        """Waits until all `ranks` have come here, or one is excused. All get the same answer."""
        store, prefix = _torch.default_store(), f"opwatch/{self._run()}/{plugin}"
        self._calls[plugin] += 1
        call = f"{prefix}/{ranks[0]}/{self._calls[plugin]}"
        answer = f"{call}/answer"
        deadline = time.monotonic() + _torch.timeout_of(dist.group.WORLD).total_seconds()
        if store.add(call, 1) == len(ranks):
            store.compare_set(answer, "", "yes")
        while not store.check([answer]):
            if store.check([f"{prefix}/dropped"]) or time.monotonic() > deadline:
                store.compare_set(answer, "", "no")
            time.sleep(_POLL_S)
        return bool(store.get(answer) == b"yes")
