"""Compares statistics records, a stretch of steps at a time, so that memory stays flat."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opwatch.analysis import sql
from opwatch.analysis.database import Database, Row
from opwatch.analysis.diff.result import Outcome, Tolerance

RECORDS_AT_ONCE = 400_000
UNNEEDED = (
    *("histogram", "histogram_start", "num_zero", "level", "message", "run_id"),
    *("fp16_overflow", "fp16_flush", "fp8_overflow", "fp8_flush"),
)
# The statistics of equal tensors can differ this much between a CPU and a GPU.
ROUNDING = 1e-9

_MEASURES = ("min", "max", "mean", "std", "rms")
_SHOWN = ("rank", "dtype", "shape", "num_nan", "num_inf", "fingerprint", *_MEASURES)


@dataclass(frozen=True)
class Sides:
    """Two queries for records, and the columns beside step and name by which they pair up."""

    a: str
    b: str
    keys: tuple[str, ...] = ("rank",)


def compare(database: Database, sides: Sides, tolerance: Tolerance) -> Outcome:
    outcome = Outcome("stats")
    for low, high in database.progress.over("comparing statistics", [*_stretches(database, sides)]):
        pairs = paired(sides, tolerance, f"step BETWEEN {low} AND {high}")
        tensors = database.rows(
            f"""SELECT name, count(*) AS compared, count(reason) AS differing,
                min(step) FILTER (reason NOT NULL) AS first_step,
                max(size) FILTER (reason NOT NULL) AS largest,
                arg_max(step, size) FILTER (reason NOT NULL) AS at
            FROM ({pairs}) GROUP BY name"""
        )
        outcome.compared += sum(tensor.pop("compared") for tensor in tensors)
        differing = [tensor for tensor in tensors if tensor["differing"]]
        for tensor in differing:
            outcome.count(**tensor)
        if differing and outcome.first is None:
            step = min(tensor["first_step"] for tensor in differing)
            outcome.offer(_first(database, paired(sides, tolerance, f"step = {step}")))
    return outcome


def paired(sides: Sides, tolerance: Tolerance, where: str) -> str:
    """Each pair, with the `reason` why it differs, or null, and the relative `size` of that."""
    rtol = ROUNDING if tolerance.exact else tolerance.rtol + ROUNDING
    # Against the tensor's magnitude: a mean near zero is no measure of its own error.
    peak = "greatest(abs(a.min), abs(a.max), abs(b.min), abs(b.max))"
    scales = {m: peak if m in ("min", "max") else "greatest(a.rms, b.rms)" for m in _MEASURES}
    gaps = {m: f"if(a.{m} = b.{m}, 0, abs(a.{m} - b.{m}))" for m in _MEASURES}
    beyond = " OR ".join(
        f"{gaps[m]} > {tolerance.atol!r}::DOUBLE + {rtol!r}::DOUBLE * {scales[m]}" for m in gaps
    )
    relative = ", ".join(f"if({gaps[m]} = 0, 0, {gaps[m]} / {scales[m]})" for m in gaps)
    bitwise = f"{tolerance.exact} AND a.fingerprint NOT NULL AND b.fingerprint NOT NULL"
    packed = {s: ", ".join(f'"{c}" := {s}."{c}"' for c in _SHOWN) for s in "ab"}
    return f"""SELECT step, training, name, call, a.kind, a.position, CASE
            WHEN a.shape <> b.shape THEN 'shape'
            WHEN a.num_nan <> b.num_nan OR a.num_inf <> b.num_inf THEN 'nonfinite'
            WHEN {bitwise}
                THEN if(a.fingerprint <> b.fingerprint OR a.dtype <> b.dtype, 'bits', NULL)
            WHEN {beyond} THEN 'statistics'
        END AS reason,
        if(reason IN ('shape', 'nonfinite'), 'inf'::DOUBLE, greatest({relative})) AS size,
        struct_pack({packed["a"]}) AS in_a, struct_pack({packed["b"]}) AS in_b
        FROM ({_unscaled(sides.a, where)}) AS a JOIN ({_unscaled(sides.b, where)}) AS b
        USING ({", ".join(("step", "training", "name", "call", *sides.keys))})"""


def names(database: Database, records: str) -> set[str]:
    return {*database.column(f"SELECT DISTINCT name FROM ({records})")}


def _unscaled(records: str, where: str) -> str:
    """GradScaler's factor is taken out, so that float16 compares with float32."""
    scale = "if(kind = 'grad' AND loss_scale > 0, loss_scale, 1)"
    replaced = ", ".join(f"{m} / {scale} AS {sql.identifier(m)}" for m in _MEASURES[:-1])
    return f"""SELECT * REPLACE ({replaced}),
        l2 / {scale} / sqrt(greatest(numel - num_nan - num_inf, 1)) AS rms
        FROM ({records}) WHERE {where}"""


def _stretches(database: Database, sides: Sides) -> Iterator[tuple[int, int]]:
    counts = "SELECT step, count(*) AS records FROM ({}) GROUP BY step"
    for row in database.rows(
        f"""SELECT min(step) AS low, max(step) AS high FROM (
            SELECT step, sum(greatest(a.records, b.records)) OVER (ORDER BY step) AS so_far
            FROM ({counts.format(sides.a)}) AS a JOIN ({counts.format(sides.b)}) AS b USING (step)
        ) GROUP BY (so_far - 1) // {RECORDS_AT_ONCE} ORDER BY low"""
    ):
        yield row["low"], row["high"]


def _first(database: Database, pairs: str) -> Row:
    (first,) = database.rows(
        f"""SELECT step, training, name, kind, call, reason, size, in_a AS a, in_b AS b
        FROM ({pairs}) WHERE reason NOT NULL ORDER BY training, position, in_b.rank, name LIMIT 1"""
    )
    return first
