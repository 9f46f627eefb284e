"""Lets a rank learn whether the others are coming, before it waits for them in a collective.

It works through the job's store, since a rank that has gone on enters no collective of ours.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from opwatch import _torch

_FIRST_POLL_S, _LAST_POLL_S = 0.0005, 0.05
_POST_S = 5.0
_calls: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


class RollCall:
    """For plugins that a rank may drop.

    `run` gives a name that is the same on all ranks, and new for each monitor.
    """

    def __init__(self, run: Callable[[], str]) -> None:
        self._run = run
        self._calls: Counter[str] = Counter()

    def excuse(self, plugin: str) -> None:
        """This rank answers no further call for `plugin`."""
        post(_torch.default_store().set, f"opwatch/{self._run()}/{plugin}/dropped", "")

    def all_present(self, plugin: str, ranks: list[int]) -> bool:
        """Waits until all `ranks` have come here, or one is excused."""
        prefix = f"opwatch/{self._run()}/{plugin}"
        self._calls[plugin] += 1
        call = f"{prefix}/{ranks[0]}/{self._calls[plugin]}"
        patience = _torch.timeout_of(dist.group.WORLD).total_seconds()
        return _call(call, len(ranks), patience, f"{prefix}/dropped")


def all_come(name: str, patience: float) -> bool:
    """Whether all ranks call this with `name` before one loses patience."""
    calls = _calls.setdefault(dist.group.WORLD, Counter())
    calls[name] += 1
    with suppress(RuntimeError):  # The store has gone with a rank that failed.
        return _call(f"opwatch/{name}/{calls[name]}", dist.get_world_size(), patience)
    return False


def _call(key: str, count: int, patience: float, *excuses: str) -> bool:
    """Whether `count` ranks come before any key of `excuses` is set. All get the same answer."""
    store, answer = _torch.default_store(), f"{key}/answer"
    if store.add(key, 1) == count:
        store.compare_set(answer, "", "yes")
    wait_until(lambda: any(store.check([each]) for each in (answer, *excuses)), patience)
    return bool(store.compare_set(answer, "", "no") == b"yes")


def post(request: Callable[..., object], *args: str) -> None:
    """A request to the store after a failure, which may have been that of the store's own host.

    It is made on a thread, since a store on a lost machine neither answers nor fails.
    """

    def run() -> None:
        with suppress(RuntimeError):
            request(*args)

    thread = threading.Thread(target=run, name="opwatch-store", daemon=True)
    thread.start()
    thread.join(_POST_S)


def wait_until(is_ready: Callable[[], bool], seconds: float) -> bool:
    """It asks ever less often, since all ranks but a slow one may be asking the same store."""
    deadline, pause = time.monotonic() + seconds, _FIRST_POLL_S
    while not (ready := is_ready()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.25 * pause, _LAST_POLL_S)
    return ready
