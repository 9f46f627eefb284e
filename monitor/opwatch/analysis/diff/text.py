"""The comparison in words."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from opwatch.analysis.database import Row
from opwatch.analysis.wording import aligned, counted, one_line, ranges

SHOWN = 10
_NOUNS = {"stats": "statistics record", "fields": "dumped field", "params": "dumped parameter"}
_REASONS = {
    "bits": "the bits differ",
    "statistics": "the statistics differ",
    "nonfinite": "the number of NaNs or infinities differs",
    "shape": "the shapes differ",
    "values": "the values differ",
}


def render(found: Row) -> str:
    sections = (
        _head(found),
        _first(found) if found["first"] else (),
        _loss(found.get("first_loss")),
        _most(found["most_different"]),
        _settings(found.get("settings", [])),
        (f"note: {one_line(note)}" for note in found["notes"]),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _head(found: Row) -> Iterator[str]:
    tolerance, runs = found["tolerance"], [one_line(run) for run in found["runs"]]
    who = f"A ({runs[0]}) and B ({runs[1]})" if runs[1:] else f"Ranks {ranges(found['ranks'])}"
    within = f"within rtol {tolerance['rtol']:g} and atol {tolerance['atol']:g}"
    compared = " and ".join(counted(n, _NOUNS[key]) for key, n in found["compared"].items() if n)
    yield f"{who} {'are alike' if found['alike'] else 'differ'}."
    differing = f"{found['differing']:,}" if found["differing"] else "none"
    yield f"Compared {compared} {'exactly' if tolerance['exact'] else within}; {differing} differ."


def _first(found: Row) -> Iterator[str]:
    first, by_rank = found["first"], "ranks" in found
    a, b = first["a"], first["b"]
    where = [
        f"step {first['step']}" if first["training"] else f"evaluation before step {first['step']}"
    ]
    if not by_rank and (rank := a.get("rank", first.get("rank"))) is not None:
        where.append(f"rank {rank}")
    name = f"the field {first['name']}" if first["source"] == "fields" else first["name"]
    name += f" (call {first['call']})" if first.get("call") else ""
    if first["source"] == "fields":
        name += f" of row {first['row']}" if first["id"] is None else f" of sample {first['id']}"
    index = f", first at flat index {first['index']}" if "index" in first else ""
    yield f"First at {' on '.join(where)}, in {one_line(name)}: {_REASONS[first['reason']]}{index}"
    if "step_b" in first and (first["step_b"], first["rank_b"]) != (first["step"], first["rank"]):
        yield f"B had that sample at step {first['step_b']} on rank {first['rank_b']}."
    labels = [f"rank {side['rank']}" for side in (a, b)] if by_rank else ["A", "B"]
    uncompared = ("rank",) if found["tolerance"]["exact"] else ("rank", "fingerprint")
    keys = [key for key in a if key not in uncompared and _cell(a[key]) != _cell(b[key])]
    yield from aligned([["", "", *labels], *(["", k, _cell(a[k]), _cell(b[k])] for k in keys)])
    if drifted := found.get("drifted_ranks"):
        yield f"Rank {ranges(drifted)} drifted from the others."
    if found["tolerance"]["exact"] and a.get("dtype") != b.get("dtype"):
        yield "The dtypes differ; --rtol and --atol compare within a tolerance."


def _cell(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else one_line(value, 60)


def _loss(loss: Row | None) -> Iterator[str]:
    if loss:
        values = f"{_cell(loss['a'])} and {_cell(loss['b'])}"
        yield f"The losses first differ at step {loss['step']} on rank {loss['rank']}: {values}"


def _most(tensors: list[Row]) -> Iterator[str]:
    if tensors:
        rows = [["", "tensor", "relative", "at step", "first at", "times"]]
        for tensor in tensors[:SHOWN]:
            name = tensor["name"] + ("" if tensor["source"] == "stats" else " (dumped)")
            counts = (str(tensor[key]) for key in ("largest_step", "first_step", "differing"))
            rows.append(["", one_line(name, 80), f"{tensor['largest']:.3g}", *counts])
        yield "The largest differences"
        yield from aligned(rows, right=(2, 3, 4, 5))


def _settings(settings: list[Row]) -> Iterator[str]:
    if settings:
        rows = [
            ["", one_line(row["key"], 60)]
            + [one_line(json.dumps(row[side], ensure_ascii=False), 40) for side in "ab"]
            for row in settings
        ]
        yield "Configs and versions"
        yield from aligned([["", "", "A", "B"], *rows])
