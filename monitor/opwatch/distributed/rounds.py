"""Numbers the rounds of an elastic job alike on every machine, without making any rank wait.

torchrun tells its workers no such number. TORCHELASTIC_RESTART_COUNT is each agent's own count of
its workers' failures, so it stays as it is on a machine that restarts because another has failed.
Instead, each process claims its rank in the latest round in torchrun's store, and opens the next
round if it finds that the latest one is over.
"""

from __future__ import annotations

import os
import secrets
import time
from pathlib import Path
from typing import Any

_PROCESS = secrets.token_hex(8)  # a second monitor in a process is in the same round


def find_round(store: Any, rank: int, world_size: int, restarts: int) -> int:
    """`restarts` is the count of this machine's agent."""

    def claim(key: str, value: object) -> str:
        """The value of whoever came first."""
        return str(store.compare_set(f"opwatch/{key}", "", str(value)).decode())

    def missed(number: int) -> bool:
        """Whether this rank's last process died so early that it left no claim in the round."""
        if not restarts or (number and store.check([f"opwatch/{number - 1}/rank/{rank}"])):
            return False
        # This is the last resort, since it compares two machines' clocks.
        return float(claim(f"{number}/opened", time.time())) < _launched()

    machine = os.environ.get("GROUP_RANK")
    claims = {"size": world_size, f"machine/{machine}": restarts, f"rank/{rank}": _PROCESS}
    number = int(claim("round", 0))
    while missed(number) or any(claim(f"{number}/{k}", v) != str(v) for k, v in claims.items()):
        store.compare_set("opwatch/round", str(number), str(number + 1))
        number += 1
    claim(f"{number}/opened", time.time())
    return number


def _launched() -> float:
    """When the agent started this worker, which is when it made the worker's log folder."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    try:
        return Path(error_file).parent.stat().st_mtime if error_file else 0
    except OSError:
        return 0
