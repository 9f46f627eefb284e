"""The verdict in a few lines, for the end of `opwatch run`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from opwatch.analysis.database import Row, for_command
from opwatch.analysis.folder import Folder
from opwatch.analysis.report import verdict as verdicts
from opwatch.analysis.report import wording
from opwatch.analysis.report.problems import gravest_first, is_meant
from opwatch.analysis.wording import counted, number, one_line, ranges

SHOWN = 4  # of the problems


def closing_words(run_dir: Path) -> str:
    with for_command() as database, database.progress.shown():
        verdict = verdicts.reach(Folder(database, run_dir, unneeded=verdicts.UNNEEDED))
        disabled = database.rows(
            """SELECT plugin, min(step) AS step FROM notable WHERE event = 'plugin_disabled'
            GROUP BY plugin ORDER BY ALL"""
        )
    rows = [*_troubles(verdict)]
    rows += [("off", f"{each['plugin']}, from step {each['step']}") for each in disabled]
    path = os.path.relpath(run_dir) if run_dir.is_relative_to(Path.cwd()) else str(run_dir)
    rows.append(("report", shlex.join(["opwatch", "report", path])))
    lines = [f"  {label:8} {one_line(text, 400)}" for label, text in rows]
    return "\n".join([_summary(verdict, is_whole=not disabled), *lines])


def _summary(verdict: Row, is_whole: bool) -> str:
    steps = verdict["steps"]
    ran = counted(steps["count"], "step")
    if steps["first_loss"] is not None:
        ran += f", loss {number(steps['first_loss'])} to {number(steps['last_loss'])}"
    counts = {
        "failure": bool(verdict["first_failure"]),
        "problem": verdict["problem_count"],
        "warning": len(verdict["warnings"]),
    }
    found = ", ".join(counted(int(count), noun) for noun, count in counts.items() if count)
    is_checked = is_whole and verdict["plugins"] and steps["count"]
    found = found or ("no trouble was found" if is_checked else "")
    return f"{ran}; {found}" if found else ran


def _troubles(verdict: Row) -> Iterator[tuple[str, str]]:
    if failure := verdict["first_failure"]:
        finding = failure["finding"] or {}
        what = wording.finding_title(finding) if finding else failure["message"]
        yield "failure", f"{what}{_where(failure | finding, verdict)}"
    grave = [each for each in gravest_first(verdict["problems"]) if not is_meant(each)]
    for each in grave[:SHOWN]:
        yield "problem", f"{each['kind']}{_where(each, verdict)}"
    if meant := [each["kind"] for each in verdict["problems"] if is_meant(each)]:
        yield "note", f"{', '.join(dict.fromkeys(meant))}, which may be meant"
    if skipped := verdict["skipped_steps"]:
        yield "skipped", f"step {ranges(skipped)}"


def _where(row: Row, verdict: Row) -> str:
    line = wording.nearby(row.get("source"), verdict)
    return f", at step {row['step']}" + (f", {line}" if line else "")
