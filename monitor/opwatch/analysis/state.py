"""How a run's last attempt has ended, or whether it still runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from opwatch.analysis.folder import Folder

INTERRUPTED = "regexp_matches(data->>'error', '^(KeyboardInterrupt|SIGTERM$)')"


@dataclass(frozen=True)
class RunState:
    status: Literal["finished", "failed", "interrupted", "unfinished"]
    error: str | None
    alive: bool | None  # whether a rank that has not ended still runs; None if that cannot be seen
    killed_ranks: list[int]


def state_of(folder: Folder) -> RunState:
    ends = folder.database.rows(
        f"""SELECT rank, data->>'error' AS error, {INTERRUPTED} AS interrupted FROM notable
        WHERE event = 'end' AND plugin IS NULL AND attempt = ? ORDER BY interrupted, timestamp""",
        folder.attempts[-1],
    )
    ended = {end["rank"] for end in ends}
    others = {rank: folder.alive(rank) for rank in folder.ranks if rank not in ended}
    killed = [rank for rank, alive in others.items() if alive is False]
    # A job does not outlive one of its ranks, so one that is seen to be gone speaks for the unseen.
    alive = True if any(others.values()) else False if killed or not others else None
    failed = next((end for end in ends if end["error"]), None)
    # A launcher terminates the other ranks when one is killed, which is then what happened.
    if failed and not (killed and failed["error"] == "SIGTERM"):
        status: Literal["interrupted", "failed"]
        status = "interrupted" if failed["interrupted"] else "failed"
        return RunState(status, failed["error"], alive, killed)
    return RunState("unfinished" if others else "finished", None, alive, killed)
