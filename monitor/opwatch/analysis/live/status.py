"""The few lines that say how a run is doing now."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import median

from opwatch.analysis.database import Row
from opwatch.analysis.folder import Folder
from opwatch.analysis.report import problems, verdict, wording
from opwatch.analysis.state import RunState
from opwatch.analysis.wording import duration, number, one_line, ranges

RECENT = 100  # steps
# A silence is unusual from this many seconds and this many step times on.
SILENT_S, SILENT_STEPS = 60, 20
DEAD_S = 24 * 3600  # for a run whose processes cannot be seen from here
EVEN = 0.02  # ranks whose step times differ by less keep pace
_BARS, _BAR_COUNT = "▁▂▃▄▅▆▇█", 25


class Status:
    """Of the last attempt's recent steps."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._attempt = folder, folder.run[-1]
        own = f"FROM every_steps WHERE attempt = {self._attempt.number}"
        since = (self._attempt.last_step or 0) - RECENT
        self._steps = folder.database.rows(
            f"""SELECT step, avg(loss) AS loss, max(duration_s) AS seconds,
                sum(data_wait_s) AS waited, sum(duration_s) FILTER (data_wait_s NOT NULL) AS of
            {own} AND step > {since} GROUP BY step ORDER BY step"""
        )
        self._ranks = folder.database.rows(
            f"""SELECT rank, max(step) AS step, avg(duration_s) FILTER (step > {since}) AS seconds,
                sum(data_wait_s) FILTER (step > {since}) / nullif(
                    sum(duration_s) FILTER (step > {since} AND data_wait_s NOT NULL), 0
                ) AS wait
            {own} GROUP BY rank ORDER BY rank"""
        )
        self._trouble = wording.trouble(problems.summarize(folder.database, verdict.MOST_LISTED))
        self._seconds = median([step["seconds"] or 0 for step in self._steps] or [0])

    def is_over(self, state: RunState) -> bool:
        if state.alive is None:
            return state.status != "unfinished" or self._silence() > DEAD_S
        return not state.alive

    def lines(self, state: RunState) -> list[str]:
        rows = {"step": self._progress(), "loss": self._loss(), "time": self._time()}
        rows |= {"slowest": self._slowest(), "verdict": self._trouble, "error": state.error}
        if state.alive and state.killed_ranks:
            rows["killed"] = f"rank {ranges(state.killed_ranks)}"
        labelled = [f"  {label:9}{one_line(text)}" for label, text in rows.items() if text]
        return [f"{one_line(self._folder.name)} {self._headline(state)}", *labelled]

    def _silence(self) -> float:
        now = datetime.now(UTC).replace(tzinfo=None)
        return max((now - self._attempt.last_event).total_seconds(), 0)

    def _headline(self, state: RunState) -> str:
        if state.status != "unfinished":
            ended = "was interrupted" if state.status == "interrupted" else f"has {state.status}"
            return ended + ", but some ranks still run" * bool(state.alive)
        silence = self._silence()
        if state.alive is False:
            return f"is dead: it was killed, and its last event is {duration(silence)} old"
        if silence < max(SILENT_S, SILENT_STEPS * self._seconds):
            return "is running"
        if state.alive:
            return f"is alive, but has been silent for {duration(silence)}"
        return f"has been silent for {duration(silence)}, so it is probably dead or stuck"

    def _progress(self) -> str:
        attempt = self._attempt
        if attempt.last_step is None or attempt.first_time is None or attempt.last_time is None:
            return "none has ended"
        lasted = (attempt.last_time - attempt.first_time).total_seconds() + self._seconds
        resumed = f" of attempt {attempt.number}" if attempt.continues else ""
        return (
            f"{attempt.last_step:,}{resumed}, after {duration(lasted)} from {attempt.first_step:,}"
        )

    def _loss(self) -> str | None:
        losses = [step["loss"] for step in self._steps if step["loss"] is not None]
        if not losses:
            return None
        return f"{number(losses[-1])}  {_sparkline(losses)}  from {number(losses[0])}"

    def _time(self) -> str | None:
        if not self._steps:
            return None
        parts = [f"{duration(self._seconds)} a step"]
        if total := sum(step["of"] or 0 for step in self._steps):
            share = sum(step["waited"] or 0 for step in self._steps) / total
            parts.append(f"{share:.0%} of it waiting for data")
        waits = [rank for rank in self._ranks if rank["wait"] is not None]
        if waits[1:] and (most := max(waits, key=lambda rank: rank["wait"]))["wait"] >= EVEN:
            parts.append(f"most on rank {most['rank']} with {most['wait']:.0%}")
        return ", ".join(parts)

    def _slowest(self) -> str | None:
        if not self._ranks[1:]:
            return None
        # Ranks' files are read one after another, so a small lag may be ours.
        behind = min(self._ranks, key=lambda rank: rank["step"])
        lag = max(rank["step"] for rank in self._ranks) - behind["step"]
        if lag > 1 and lag * self._seconds > 5:
            return f"rank {behind['rank']}, which is only at step {behind['step']:,}"
        timed: list[Row] = sorted(
            (rank for rank in self._ranks if rank["seconds"]), key=lambda rank: rank["seconds"]
        )
        if not timed[1:]:
            return None
        excess = timed[-1]["seconds"] / median(rank["seconds"] for rank in timed[:-1]) - 1
        if excess < EVEN:
            return f"none: the {len(timed)} ranks keep pace"
        slowest = f"rank {timed[-1]['rank']}, at {duration(timed[-1]['seconds'])} a step"
        return f"{slowest}: {excess:.0%} more than the others"


def _sparkline(values: Sequence[float]) -> str:
    """A stretch that is not finite is a `!`."""
    size = math.ceil(len(values) / _BAR_COUNT)
    chunks = (values[at : at + size] for at in range(0, len(values), size))
    means = [sum(value / len(chunk) for value in chunk) for chunk in chunks]
    finite = [mean for mean in means if math.isfinite(mean)] or [0]
    low, span = min(finite) / 2, max(finite) / 2 - min(finite) / 2 or 1  # halved, lest it overflow
    return "".join(
        _BARS[round((mean / 2 - low) / span * (len(_BARS) - 1))] if math.isfinite(mean) else "!"
        for mean in means
    )
