"""The verdict in words, for the terminal and the page alike."""

from __future__ import annotations

from collections import Counter
from datetime import timedelta

from opwatch.analysis.database import Row
from opwatch.analysis.report.problems import DIVERGENCE, gravest_first, is_meant
from opwatch.analysis.wording import counted, duration, number, ranges, some
from opwatch.events.problems import problem_facts
from opwatch.finding import sample_lines

_UNFINISHED = {
    True: "is still running",
    False: "was killed",
    None: "has not ended (still running, or killed)",
}
_COUNTED = {"nan": "NaN", "posinf": "+inf", "neginf": "-inf"}


def headline(verdict: Row) -> str:
    status, steps = verdict["status"], counted(verdict["steps"]["count"], "step")
    return f"{_UNFINISHED[verdict['alive']] if status == 'unfinished' else status} after {steps}"


def last_seen(verdict: Row) -> str:
    """How far a run has come that did not finish."""
    step, when = verdict["last_step"], f"{verdict['last_event']:%Y-%m-%d %H:%M:%S} UTC"
    reached = "No step has ended" if step is None else f"Its last step is {step}"
    state = {"interrupted": "was interrupted"}.get(verdict["status"], _UNFINISHED[verdict["alive"]])
    return f"The run {state}. {reached}, and its last event is from {when}."


def facts(verdict: Row) -> dict[str, str]:
    steps, versions = verdict["steps"], verdict["versions"]
    gpus: Counter[str] = Counter(verdict["devices"])
    devices = [f"{count} x {name}" for name, count in gpus.items()]
    setup = [
        nearby(verdict["script"], verdict),
        counted(verdict["world_size"], "rank"),
        *(devices or ["CPU"] * bool(versions)),
    ]
    setup += [f"{name} {versions[name]}" for name in ("torch", "opwatch") if name in versions]
    rows = {"ran": ", ".join(filter(None, setup)), "plugins": ", ".join(verdict["plugins"])}
    if started := verdict["started"]:
        lasted = timedelta(seconds=round((verdict["last_event"] - started).total_seconds()))
        attempts = verdict["attempts"]
        again = f", in {len(attempts)} attempts" if attempts[1:] else ""
        rows["time"] = f"from {started:%Y-%m-%d %H:%M:%S} UTC for {lasted}{again}"
    if steps["count"]:
        each = duration(steps["median_duration_s"] or 0)
        rows["steps"] = f"{steps['first']} to {steps['last']}, median {each}"
    if resumes := verdict["resumes"]:
        rows["resumed"] = some([f"attempt {r['attempt']} at step {r['step']}" for r in resumes], 4)
    if steps["first_loss"] is not None:
        rows["loss"] = f"{number(steps['first_loss'])} to {number(steps['last_loss'])}"
    if skipped := verdict["skipped_steps"]:
        rows["skipped"] = f"{counted(len(skipped), 'step')}: {ranges(skipped)}"
    failure = verdict["later_failure"] or verdict["first_failure"]
    has_failed = verdict["status"] == "failed" and failure
    if has_failed and _ended_otherwise(verdict, failure):
        rows["ended by"] = verdict["error"]
    # A finding has a line of its own, and the one that raised it would only mislead.
    if "ended by" in rows or not (has_failed and failure["finding"]):
        rows["stopped"] = _stops(verdict)
    return {label: text for label, text in rows.items() if text}


def _stops(verdict: Row) -> str:
    def stop(row: Row) -> str:
        who = f"rank {ranges(row['ranks'], 3)} " if verdict["world_size"] > 1 else ""
        return f"{who}at {nearby(row['source'], verdict)}"

    return "; ".join(map(stop, verdict["stopped_at"]))


def _ended_otherwise(verdict: Row, failure: Row) -> bool:
    first_line = (failure["message"] or "").partition("\n")[0]
    return not verdict["error"].endswith(first_line)


def nearby(path: str | None, verdict: Row) -> str:
    """A path as seen from where the run was started."""
    return (path or "").removeprefix(f"{verdict['working_dir']}/")


def place(row: Row, verdict: Row) -> str:
    attempt = f" of attempt {row['attempt']}" if verdict["attempts"][1:] else ""
    return f"step {row['step']}{attempt} on rank {row['rank']}"


def finding_title(finding: Row) -> str:
    what = "NaN" if finding["kind"] == "nan" else "Infinity"
    if finding["phase"] == "input":
        return f"{what} came in with {finding['tensor'] or 'the data'}"
    if finding["op"] is None:
        return f"{what} arose in {finding['phase'] or 'the step'}"
    phase = f"backward of {finding['forward_op']}" if finding["forward_op"] else finding["phase"]
    return f"{what} born in {finding['op']} ({phase})"


def finding_facts(finding: Row, verdict: Row, most: int) -> dict[str, str]:
    """`most` limits each list."""
    counts = [f"{n:,} {_COUNTED[kind]}" for kind, n in (finding["counts"] or {}).items() if n]
    tensor = finding["dtype"] and f"{finding['dtype']} {finding['shape']} with {', '.join(counts)}"
    bad = zip(finding["indices"] or (), finding["values"] or (), strict=False)
    damage, occurrences = finding["damage"] or [], finding["occurrences"] or 1
    rows = {
        "module": finding["module"],
        "line": nearby(finding["source"], verdict),
        "library": finding["library_source"],
        "cause": finding["cause"],
        "tensor": ", ".join(filter(None, (finding["tensor"], tensor))),
        "first": finding["shape"] and ", ".join(f"{at} = {value}" for at, value in bad),
        **sample_lines(finding, most),
        # The finding itself holds only the first few, so their number says nothing.
        "damage": ", ".join(map(str, [*damage[:most], "..."] if damage[most:] else damage)),
        "repeats": occurrences > 1 and f"{occurrences:,} times by this step",
        "note": finding["note"],
        "bundle": nearby(finding["bundle"], verdict),
    }
    return {label: text for label, text in rows.items() if text}


def trouble(verdict: Row) -> str | None:
    """Why a run is not healthy although it may have no failure."""
    if not (count := verdict["problem_count"]):
        return None
    grave = [each for each in gravest_first(verdict["problems"]) if not is_meant(each)]
    kinds = some([*dict.fromkeys(str(each["kind"]) for each in grave)], 5)
    diverged = grave and grave[0]["kind"] == DIVERGENCE
    began = f"diverged at step {grave[0]['step']}, and " if diverged else ""
    return f"The run {began}has {counted(count, 'problem')}: {kinds}."


def problem_place(problem: Row, verdict: Row) -> str:
    return warning_cells(problem | {"last_step": problem["step"], "count": 1}, verdict)[0]


def problem_lines(problem: Row, verdict: Row) -> dict[str, str]:
    return problem_facts(problem | {"source": nearby(problem["source"], verdict)})


def warning_cells(warning: Row, verdict: Row) -> tuple[str, str]:
    """Where, and what."""
    first, last = warning["step"], warning["last_step"]
    where = [f"step {first}" if first == last else f"steps {first} to {last}"]
    if verdict["attempts"][1:]:
        where.append(f"attempt {warning['attempt']}")
    if verdict["world_size"] > 1:
        where.append(f"rank {ranges(warning['ranks'], 3)}")
    if warning["count"] > len(warning["ranks"]):
        where.append(f"{warning['count']:,} times")
    return ", ".join(where), warning["message"]


def is_first_failure(finding: Row, verdict: Row) -> bool:
    # Not by equality, which a NaN among its values would spoil.
    failure = verdict["first_failure"]
    keys = ("attempt", "step", "rank", "timestamp")
    return bool(failure and failure["finding"] and all(finding[k] == failure[k] for k in keys))


def quant_format(layer: Row) -> str:
    return f"int{layer['bits']}" if layer["format"] == "int" else str(layer["format"])
