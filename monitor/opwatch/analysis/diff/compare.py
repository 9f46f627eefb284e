"""The whole comparison, as the values that `--json` prints. See docs/diff.md."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from opwatch.analysis import sql
from opwatch.analysis.database import Database, Row
from opwatch.analysis.diff import dumps, stats
from opwatch.analysis.diff.result import Outcome, Tolerance, stage
from opwatch.analysis.folder import Folder
from opwatch.analysis.wording import counted, one_line, some
from opwatch.errors import OpwatchError

VERSION = 1
MOST_LISTED = 100
# What data-parallel ranks hold alike. A shard has fewer values than its shape says.
_REPLICATED = "kind IN ('param', 'param_grad') AND numel >= coalesce(list_product(shape), 1) - 0.5"
_RECORD = (
    '  plugins:\n    tensor_stats: {{select: [{}"param:*", "param_grad:*"], fingerprint: true}}'
)


def runs(database: Database, path_a: str, path_b: str, tolerance: Tolerance) -> Row:
    a, b = (Folder(database, *run, stats.UNNEEDED) for run in ((path_a, "a"), (path_b, "b")))
    for folder in a, b:
        folder.check()
    notes = [f"{f.schema.upper()}: {notice}" for f in (a, b) for notice in f.notices()]
    same_ranks = a.world_size == b.world_size
    where = "true" if same_ranks else _REPLICATED
    sides = stats.Sides(f"FROM a.stats WHERE {where}", f"FROM b.stats WHERE {where}")
    recorded = stats.compare(database, sides, tolerance)
    names_a, names_b = stats.names(database, sides.a), stats.names(database, sides.b)
    for label, alone in ("A", names_a - names_b), ("B", names_b - names_a):
        if alone:
            notes.append(f"statistics only in {label}: {some(sorted(alone), 3)}")
    if not same_ranks:
        notes.append(
            f"A has {counted(a.world_size, 'rank')} and B has {b.world_size}, so of the statistics "
            "only those of whole parameters and their gradients are compared"
        )
    spans = [database.column(f"SELECT [min(step), max(step)] FROM {s}.steps")[0] for s in "ab"]
    if spans[0] != spans[1]:
        has = ["no step" if low is None else f"steps {low} to {high}" for low, high in spans]
        notes.append(f"A has {has[0]} and B has {has[1]}")
    outcomes = [recorded, dumps.fields(a, b, tolerance), dumps.params(a, b, tolerance)]
    notes += [note for outcome in outcomes for note in outcome.notes]
    loss = _first_loss(database, tolerance) if same_ranks else None
    if not any(outcome.compared for outcome in outcomes):
        notes += [f"the losses first differ at step {loss['step']}"] if loss else []
        raise _nothing(
            "the runs have no statistics, fields or parameters in common. Record in both:\n"
            + _RECORD.format('"module:*", '),
            notes,
        )
    found = _summary(outcomes, tolerance)
    # Dumps are compared in any order of the samples, and the order changes each step's loss.
    found["alike"] &= not (loss and recorded.compared)
    return found | {
        "runs": [a.name, b.name],
        "first_loss": loss,
        "settings": list(_differences(_settings(a), _settings(b))),
        "notes": notes,
    }


def ranks(database: Database, path: str, tolerance: Tolerance) -> Row:
    """Every rank against the lowest one."""
    folder = Folder(database, path, unneeded=stats.UNNEEDED)
    folder.check(["stats"])
    replicated = f"FROM stats WHERE {_REPLICATED}"
    recorded = database.column(f"SELECT DISTINCT rank FROM ({replicated}) ORDER BY 1")
    if folder.world_size == 1:
        raise _nothing(f"{folder.path} has one rank", folder.notices())
    lowest = min(recorded, default=0)
    sides = stats.Sides(
        f"{replicated} AND rank = {lowest}", f"{replicated} AND rank > {lowest}", ()
    )
    outcome = stats.compare(database, sides, tolerance)
    if not outcome.compared:
        raise _nothing(
            "no two ranks have statistics of the same whole parameter; FSDP's shards differ by "
            f"design. Record:\n{_RECORD.format('')}",
            folder.notices(),
        )
    found = _summary([outcome], tolerance)
    drifted = _drifted(database, replicated, found["first"], tolerance) if found["first"] else []
    return found | {
        "runs": [folder.name],
        "ranks": recorded,
        "drifted_ranks": drifted,
        "notes": folder.notices(),
    }


def _nothing(why: str, notes: list[str]) -> OpwatchError:
    return OpwatchError(
        "\n".join([f"nothing to compare: {why}", *(f"note: {one_line(note)}" for note in notes)])
    )


def _summary(outcomes: list[Outcome], tolerance: Tolerance) -> Row:
    firsts = [outcome.first for outcome in outcomes if outcome.first]
    tensors = [tensor for outcome in outcomes for tensor in outcome.tensors.values()]
    tensors.sort(key=lambda tensor: (-tensor["largest"], tensor["first_step"], tensor["name"]))
    return {
        "schema_version": VERSION,
        "alike": not firsts,
        "tolerance": asdict(tolerance),
        "compared": {outcome.source: outcome.compared for outcome in outcomes},
        "differing": sum(tensor["differing"] for tensor in tensors),
        "first": min(
            firsts,
            key=lambda each: (each["step"], each["training"], stage(each["kind"])),
            default=None,
        ),
        "most_different": tensors[:MOST_LISTED],
    }


def _first_loss(database: Database, tolerance: Tolerance) -> Row | None:
    found = database.rows(
        """SELECT step, rank, a.loss AS a, b.loss AS b
        FROM a.steps AS a JOIN b.steps AS b USING (step, rank)
        WHERE a.loss <> b.loss AND (
            NOT isfinite(a.loss - b.loss)
            OR abs(a.loss - b.loss) > ? + ? * greatest(abs(a.loss), abs(b.loss))
        ) ORDER BY step, rank LIMIT 1""",
        tolerance.atol,
        tolerance.rtol,
    )
    return found[0] if found else None


def _drifted(database: Database, records: str, first: Row, tolerance: Tolerance) -> list[int]:
    """The ranks that disagree with most others about the first difference; none in a tie."""
    name = sql.literal(first["name"])
    where = f"step = {first['step']} AND name = {name} AND call = {first['call']}"
    pairs = stats.paired(stats.Sides(records, records, ()), tolerance, where)
    agreeing = database.rows(
        f"SELECT DISTINCT in_a.rank AS a, in_b.rank FROM ({pairs}) WHERE reason IS NULL"
    )
    allies = Counter(pair["a"] for pair in agreeing)
    return sorted(rank for rank, count in allies.items() if count < max(allies.values()))


def _settings(folder: Folder) -> Row:
    start = folder.start
    return {
        "config": start.get("config", {}) | {"run_dir": None},
        "versions": start.get("versions"),
        "tf32": start.get("tf32"),
        "devices": sorted({device["name"] for device in start.get("devices", ())}),
        "world_size": folder.world_size,
    }


def _differences(a: Any, b: Any, *path: str) -> Iterator[Row]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _differences(a.get(key), b.get(key), *path, key)
    elif a != b:
        yield {"key": ".".join(path), "a": a, "b": b}
