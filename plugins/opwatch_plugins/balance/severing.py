"""Make the pending and future collectives of process groups fail, instead of waiting for ever."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from weakref import WeakSet

import torch
import torch.distributed as dist

_UNUSED_TAG = 0x0BA1A
_severed: WeakSet[dist.ProcessGroup] = WeakSet()


def sever(groups: Iterable[dist.ProcessGroup]) -> None:
    fresh = {group for group in groups if group not in _severed}
    _severed.update(fresh)
    # Each on its own thread: aborting one NCCL group can wait for a kernel of another.
    threads = [threading.Thread(target=_sever, args=(group,), daemon=True) for group in fresh]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def uses_nccl(group: dist.ProcessGroup | None) -> bool:
    return "nccl" in dist.get_backend_config(group)


def _sever(group: dist.ProcessGroup) -> None:
    if "gloo" in dist.get_backend_config(group):
        # gloo has no abort, but it closes all connections of a group when a receive times out.
        for peer in range(group.size()):
            if peer != group.rank():
                with suppress(RuntimeError):
                    never = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    never.wait(timedelta(milliseconds=1))
    if uses_nccl(group):
        group.abort()
