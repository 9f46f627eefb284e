"""Names a process so that another one can tell whether it still runs. Needs Linux's /proc."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    machine: str  # changes with a reboot, and from one container to the next
    pid: int
    started: str  # since a pid is used again


def this_process() -> Process | None:
    try:
        return Process(_machine(), os.getpid(), _status("self")[1])
    except OSError:
        return None


def is_alive(process: Process | None) -> bool | None:
    """None if that cannot be seen from here."""
    here = this_process()
    if process is None or here is None or process.machine != here.machine:
        return None
    try:
        os.getpgid(process.pid)  # /proc may hide other users' processes
        state, started = _status(str(process.pid))
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        return None
    return started == process.started and state != "Z"


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _status(pid: str) -> tuple[str, str]:
    """The state and the start time. They follow the program's name, which may hold anything."""
    fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
