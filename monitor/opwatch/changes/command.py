"""The command's side: checks a change, puts it to the ranks, and sees it through its first step."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from opwatch.analysis import columns
from opwatch.analysis.database import Row
from opwatch.analysis.live.follower import Follower
from opwatch.analysis.state import state_of
from opwatch.analysis.wording import duration, ranges
from opwatch.changes.ballot import MOST_BYTES, Answer, Ballot, Request
from opwatch.changes.edits import edit
from opwatch.config.models import Settings
from opwatch.errors import ConfigError, OpwatchError
from opwatch.events.console import say
from opwatch.text import inline

POLL_S = 0.1
FIRST_LEAD_S = 1.5  # It doubles whenever a rank could not wait.
TRIAL_S = 30.0  # for the first step with the change to end
_AS_IT_WAS = "The job is as it was."


def change(run_dir: str, overrides: list[str], timeout: float, tell: Callable[[str], None]) -> None:
    request = Request(overrides=overrides, lead_s=FIRST_LEAD_S)
    if len(json.dumps(overrides)) > MOST_BYTES:
        raise ConfigError(f"a change can have up to {MOST_BYTES:,} characters")
    with closing(_Job(run_dir, timeout)) as job:
        before = job.plugins()
        edit(job.settings(), before, overrides, loaded=None)
        applied = job.put(request)
        for key in applied["touched"]:
            verb = "added" if key not in before else "changed"
            verb = verb if key in applied["plugins"] else "removed"
            tell(f"{key} is {verb} from step {applied['step']} on")
        job.await_first_step(applied)
        for warning in job.warnings("selector_unmatched", applied):
            say(f"warning: {inline(warning)}")
        if failures := job.warnings("plugin_disabled", applied):
            why = "\n".join(failures)
            try:
                undone = job.put(Request(undoes=applied["change"], lead_s=FIRST_LEAD_S))
            except OpwatchError as error:
                cause = str(error).partition("\n")[0]
                raise OpwatchError(f"{why}\nThe change cannot be taken back: {cause}") from None
            raise OpwatchError(f"{why}\nThe change is taken back from step {undone['step']} on.")


def _new(applied: Row) -> set[str]:
    return {*applied["plugins"]} & {*applied["touched"]}


class _Job:
    """The last attempt of a run, as its log shows it."""

    def __init__(self, run_dir: str, timeout: float) -> None:
        self._follower = Follower(run_dir, columns.STATS.keys() - {"name"})
        self._timeout = timeout
        with self._follower.look() as (folder, _):
            self._path, self._attempt = folder.path, folder.attempts[-1]
            self._config: dict[str, Any] = folder.start.get("config", {})
            self._world_size = folder.world_size
        if self._is_over():
            self.close()
            raise OpwatchError(f"{inline(run_dir)} is not running, so there is nothing to change")

    def close(self) -> None:
        self._follower.close()

    def settings(self) -> Settings:
        return Settings.model_validate({k: v for k, v in self._config.items() if k != "plugins"})

    def plugins(self) -> dict[str, Any]:
        return dict([self._config, *self._events("config_changed")][-1].get("plugins", {}))

    def put(self, request: Request) -> Row:
        """The event that records the change, once every rank has logged it."""
        deadline = time.monotonic() + self._timeout
        while True:
            ballot = self._open(request)
            decision = self._decision(ballot, deadline)
            if decision.step is not None:
                return self._taken_up(ballot, decision.step, deadline)
            if decision.refusal is not None:
                raise OpwatchError(f"{decision.refusal}\n{_AS_IT_WAS}")
            request = request.model_copy(update={"lead_s": min(2 * request.lead_s, 1e6)})

    def await_first_step(self, applied: Row) -> None:
        """A step's event comes before the hooks at its end, so only the next shows them done."""
        deadline = time.monotonic() + min(self._timeout, TRIAL_S)
        while _new(applied) and self._reached() <= applied["step"] and not self._is_over():
            if time.monotonic() > deadline:
                return
            time.sleep(POLL_S)

    def warnings(self, name: str, applied: Row) -> list[str]:
        """The messages of the new plugins' events of that name."""
        events = self._events(name, f"step >= {applied['step']} AND level = 'warning'")
        return [*dict.fromkeys(e["message"] for e in events if e["plugin"] in _new(applied))]

    def _open(self, request: Request) -> Ballot:
        try:
            return Ballot.open(self._path, self._attempt, request)
        except OSError as error:
            raise OpwatchError(f"cannot write to {self._path}: {error.strerror}") from None

    def _decision(self, ballot: Ballot, deadline: float) -> Answer:
        try:
            while (decision := ballot.decision()) is None:
                if self._is_over():
                    return ballot.decide(Answer(refusal="the job ended before it answered"))
                if time.monotonic() > deadline:
                    return ballot.decide(Answer(refusal=self._silence(ballot)))
                time.sleep(POLL_S)
                ballot.count(self._world_size)
        except BaseException as error:  # Ctrl-C too
            ballot.decide(Answer(refusal="the command has left"))
            if isinstance(error, OSError):
                raise OpwatchError(f"cannot read {self._path}: {error.strerror}") from None
            raise
        if decision == Answer() and time.monotonic() > deadline:
            return Answer(refusal=self._silence(ballot))
        return decision

    def _silence(self, ballot: Ballot) -> str:
        who = "the job"
        if self._world_size > 1 and (missing := ballot.missing(self._world_size)):
            who = f"rank {ranges(missing)}"
        return (
            f"{who} has not answered within {duration(self._timeout)}. A rank answers between two "
            "steps, if it sees this folder; --timeout waits longer"
        )

    def _taken_up(self, ballot: Ballot, step: int, deadline: float) -> Row:
        while True:
            is_over = self._is_over()
            logged = [e for e in self._events("config_changed") if e["change"] == ballot.name]
            if len(logged) >= self._world_size:
                return logged[0]
            if is_over:
                raise OpwatchError(
                    f"the job ended before step {step}, which was to have the change"
                )
            if time.monotonic() > deadline:
                raise OpwatchError(
                    f"the ranks will take the change up at step {step}, but have not got there "
                    f"within {duration(self._timeout)}"
                )
            time.sleep(POLL_S)

    def _is_over(self) -> bool:
        with self._follower.look() as (folder, _):
            state = state_of(folder)
            is_replaced = folder.attempts[-1] != self._attempt
        return is_replaced or state.status != "unfinished" or state.alive is False

    def _reached(self) -> int:
        """The last step that every rank has ended."""
        steps = self._column("max(step)", "event = 'step' AND plugin IS NULL GROUP BY rank")
        return int(min(steps, default=-1))

    def _events(self, name: str, where: str = "true") -> list[Row]:
        lines = self._column("data", f"event = '{name}' AND {where} ORDER BY step, serial")
        return [json.loads(line) for line in lines]

    def _column(self, value: str, where: str) -> Sequence[Any]:
        with self._follower.look() as (folder, _):
            return folder.database.column(
                f"SELECT {value} FROM log WHERE attempt = {self._attempt} AND {where}"
            )
