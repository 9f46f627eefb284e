"""Tells which processes were launched together, without making any wait for another."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from opwatch.distributed.rounds import find_round

_JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class Launch:
    """This process's part in a launch. All ranks of the launch have the same `name`."""

    name: str
    rank: int = 0
    world_size: int = 1
    restart: int = 0  # above 0 after a restart, but each machine may have its own count
    round: int = 0  # higher after each restart that keeps the name, and the same on all ranks
    unique: bool = True  # False: the next launch of the same command may have the same name


#: While a followed worker makes its monitor: its part in its parent's launch, short of a group.
inherited: ContextVar[Launch | None] = ContextVar("inherited", default=None)


@contextmanager
def inheriting(launch: Launch) -> Iterator[None]:
    token = inherited.set(launch)
    try:
        yield
    finally:
        inherited.reset(token)


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def group_position() -> tuple[int, int] | None:
    """The rank and size of the default process group, once there is one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return distributed.get_rank(), distributed.get_world_size()


def find_launch(proposal: str) -> Launch | None:
    """The launch that a process group or a launcher's variables tell of, if any.

    Where the ranks share a store, the first one's `proposal` becomes the name.
    """
    group = group_position()
    position = group or (_number("RANK"), _number("WORLD_SIZE"))
    rank, world_size = position
    if rank is None or world_size is None:
        return None
    restart = _number("TORCHELASTIC_RESTART_COUNT") or 0
    with suppress(RuntimeError):  # the store is gone
        if (store := _agent_store()) is not None:
            number = find_round(store, rank, world_size, restart)
            return Launch(_name(store, proposal), rank, world_size, max(restart, number), number)
        if group is not None and world_size > 1:
            from opwatch import _torch

            return Launch(_name(_torch.default_store(), proposal), rank, world_size, restart)
    if world_size == 1:
        return Launch(proposal, restart=restart)
    job = _digest(*(os.environ.get(variable) for variable in _JOB_VARIABLES))
    return Launch(f"job-{job}", rank, world_size, restart, unique=False)


def may_have_peers() -> bool:
    """Whether this process looks like one of several that will form a group later."""
    if multiprocessing.parent_process() is not None or "MASTER_PORT" in os.environ:
        return True
    return any((_number(variable) or 1) > 1 for variable in _SIZE_VARIABLES)


def spawn_name() -> str | None:
    """A name that exactly the workers of one `torch.multiprocessing.spawn` call have in common."""
    process: Any = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) != "torch.multiprocessing.spawn":
        return None
    # A parent numbers its children in a row, and gives them all its random key.
    *parent, number = process._identity
    return f"spawn-{_digest(bytes(process.authkey), parent, number - process._args[1])}"


def _agent_store() -> Any:
    """torchrun serves this one before any worker starts, and keeps it over restarts."""
    distributed = sys.modules.get("torch.distributed")
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if distributed and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and host and port:
        return distributed.TCPStore(host, port, timeout=timedelta(seconds=30))
    return None


def _name(store: Any, proposal: str) -> str:
    return str(store.compare_set("opwatch/launch", "", proposal).decode())


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
