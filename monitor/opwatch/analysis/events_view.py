"""The view `events`, in which the fields of any plugin's events are columns."""

from __future__ import annotations

from opwatch.analysis import columns, sql
from opwatch.analysis.database import Database

MOST_FIELDS = 200
_WITH_OWN_VIEW = "('step', 'nonfinite', 'quant_stats', 'balance')"
_WHOLE, _REAL = {"BIGINT", "UBIGINT"}, {"BIGINT", "UBIGINT", "DOUBLE", "NONFINITE"}


def create(database: Database) -> None:
    database.progress.stage("reading the events' fields")
    fields = database.rows(
        f"""SELECT key, list(DISTINCT
            if(type = 'VARCHAR' AND (value->>'$') IN ('nan', 'inf', '-inf'), 'NONFINITE', type)
        ) AS types
        FROM (SELECT data FROM log WHERE plugin IS NOT NULL AND event NOT IN {_WITH_OWN_VIEW}),
            json_each(data)
        WHERE type <> 'NULL' AND key <> '' AND NOT contains(key, chr(0))
        GROUP BY key ORDER BY count(*) DESC, key LIMIT {MOST_FIELDS + len(columns.HEAD)}"""
    )
    taken, extra = {*columns.HEAD, "data"}, []
    for field in fields:
        if (name := field["key"]).lower() not in taken:  # SQL ignores case
            taken.add(name.lower())
            extra.append(f"{_typed(name, {*field['types']})} AS {sql.identifier(name)}")
    head = ", ".join(columns.HEAD)
    packed = ", ".join(f'"{name}" := "{name}"' for name in columns.HEAD | columns.STATS)
    database.execute(
        f"""CREATE VIEW events AS SELECT {", ".join([*columns.HEAD, *extra, "data"])} FROM (
            SELECT {head}, data AS own, data FROM log
            UNION ALL SELECT {head}, NULL, to_json(struct_pack({packed})) FROM logged_stats
        )"""
    )


def _typed(name: str, types: set[str]) -> str:
    pointer = sql.literal("/" + name.replace("~", "~0").replace("/", "~1"))
    if types & {"ARRAY", "OBJECT"}:
        return f"(own->{pointer})"
    text = f"(own->>{pointer})"
    for kind, fitting in ("BOOLEAN", {"BOOLEAN"}), ("HUGEINT", _WHOLE), ("DOUBLE", _REAL):
        if types <= fitting:
            return f"try_cast({text} AS {kind})"
    return text
