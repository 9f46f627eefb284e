"""What ran and what went wrong, as the values that `--json` prints. See docs/report.md."""

from __future__ import annotations

from dataclasses import asdict

from opwatch.analysis import columns
from opwatch.analysis.database import Database, Row
from opwatch.analysis.folder import Folder
from opwatch.analysis.report import problems, samples, sweep, trained
from opwatch.analysis.state import INTERRUPTED, state_of

VERSION = 1
UNNEEDED = columns.STATS.keys() - {"name"}
MOST_LISTED = 1000

# A NaN in evaluation, or an overflow that vanished again, is a finding but only a warning.
HARMFUL = """(level IN ('error', 'critical') OR action IS NOT DISTINCT FROM 'skip'
    OR coalesce(damage NOT IN ([], ['output']), false))"""
# Everything of level warning and above that is no harmful finding.
ALERTS = f"""(
    SELECT event, plugin, attempt, step, rank, timestamp, level,
        coalesce(data->>'kind', event) AS kind, coalesce(message, event) AS message
    FROM notable WHERE level IN ('warning', 'error', 'critical') AND event <> 'nonfinite'
    UNION ALL
    SELECT 'nonfinite', plugin, attempt, step, rank, timestamp, level, 'nonfinite',
        concat_ws(
            ': ', split_part(coalesce(message, 'nonfinite'), chr(10), 1), coalesce(note, cause)
        )
    FROM findings WHERE NOT {HARMFUL}
)"""


def reach(folder: Folder, bits: float | None = None) -> Row:
    database = folder.database
    database.progress.stage("summing up")
    failure = _first_failure(database, folder.attempts[0])
    last = folder.attempts[-1]
    (finding_count,) = database.column("SELECT count(*) FROM findings")
    start = folder.start
    return {
        "schema_version": VERSION,
        "run_dir": folder.name,
        **_life(folder),
        "stopped_at": _stopped_at(database, last),
        "script": start.get("script"),
        "working_dir": start.get("working_dir"),
        "attempts": folder.attempts,
        "resumes": [{"attempt": each.number, "step": each.first_step} for each in folder.run[1:]],
        "other_runs": folder.other_runs,
        "last_step": folder.run[-1].last_step,
        "ranks": folder.ranks,
        "world_size": folder.world_size,
        "plugins": _plugins(folder),
        "versions": start.get("versions", {}),
        "devices": [device["name"] for device in start.get("devices", ())],
        "steps": folder.step_totals.summary(),
        "first_failure": failure,
        "later_failure": (
            _first_failure(database, last) if failure and failure["attempt"] < last else None
        ),
        "finding_count": finding_count,
        "findings": _findings(database),
        **problems.summarize(database, MOST_LISTED),
        "worst_samples": samples.worst(folder),
        "warnings": _warnings(database, failure),
        "skipped_steps": folder.step_totals.skipped(),
        "parameters": trained.summarize(database),
        "quantization": _quantization(database),
        "sweeps": sweep.summarize(database, bits),
        **folder.gaps(),
        "notices": folder.notices(),
    }


def _plugins(folder: Folder) -> list[str]:
    """With those that `opwatch set` has added."""
    added = folder.database.column(
        """SELECT unnest(json_keys(data, 'plugins')) FROM notable
        WHERE event = 'config_changed' AND plugin IS NULL AND attempt = ? ORDER BY serial""",
        folder.attempts[-1],
    )
    return [*dict.fromkeys([*folder.start.get("config", {}).get("plugins", ()), *added])]


def _life(folder: Folder) -> Row:
    (life,) = folder.database.rows(
        "SELECT any_value(run_id) AS run_id, min(timestamp) AS started FROM log"
    )
    life["last_event"] = max(attempt.last_event for attempt in folder.run)
    return life | asdict(state_of(folder))


def _stopped_at(database: Database, attempt: int) -> list[Row]:
    """The lines at which an exception or SIGTERM came. That of the fewest ranks is first."""
    return database.rows(
        """FROM (
            SELECT data->>'source' AS source, list(DISTINCT rank ORDER BY rank) AS ranks
            FROM notable WHERE event = 'end' AND plugin IS NULL AND attempt = ? GROUP BY 1
        ) WHERE source NOT NULL ORDER BY len(ranks), ranks""",
        attempt,
    )


def _findings(database: Database) -> list[Row]:
    """In order of time. Of too many, those stay that stopped the run or did harm."""
    order = "attempt, step, timestamp, rank"
    return database.rows(
        f"""FROM (
            SELECT *, coalesce({HARMFUL}, false) AS harmful FROM findings
            ORDER BY harmful DESC, action IS DISTINCT FROM 'raise', {order} LIMIT {MOST_LISTED}
        ) ORDER BY {order}"""
    )


def _first_failure(database: Database, from_attempt: int) -> Row | None:
    """Within a step, a cause comes before its symptoms whatever the ranks' clocks say."""
    where = "attempt, step, rank, timestamp"
    found = database.rows(
        f"""SELECT * EXCLUDE (place) FROM (
            SELECT 0 AS place, 'finding' AS type, {where}, message FROM findings WHERE {HARMFUL}
            UNION ALL SELECT 1, 'error', {where}, message FROM {ALERTS} WHERE level <> 'warning'
            UNION ALL SELECT 2, 'loss', {where},
                'the loss is ' || replace(loss::TEXT, '-nan', 'nan')
                FROM notable WHERE event = 'step' AND plugin IS NULL AND NOT isfinite(loss)
            UNION ALL SELECT 3, 'exception', {where}, data->>'error' FROM notable
                WHERE event = 'end' AND plugin IS NULL AND NOT {INTERRUPTED}
        ) WHERE attempt >= {from_attempt} ORDER BY attempt, step, place, timestamp, rank LIMIT 1"""
    )
    if not found:
        return None
    (failure,) = found
    failure["finding"] = None
    if failure["type"] == "finding":
        (failure["finding"],) = database.rows(
            f"""FROM findings WHERE attempt = ? AND rank = ? AND step IS NOT DISTINCT FROM ?
            AND {HARMFUL} ORDER BY timestamp LIMIT 1""",
            *(failure[key] for key in ("attempt", "rank", "step")),
        )
    return failure


def _warnings(database: Database, failure: Row | None) -> list[Row]:
    """Repeats of one kind, on any rank, are one entry that has the first one's words."""
    before = "(attempt, step) <= ($1::INT, $2::BIGINT)" if failure else "true"
    return database.rows(
        f"""SELECT event, kind, plugin, {before} AS before_failure, count(*) AS count,
            unnest(first({{'attempt': attempt, 'step': step, 'message': message}}
                ORDER BY attempt, step, timestamp)),
            max(step) AS last_step, list(DISTINCT rank ORDER BY rank) AS ranks
        FROM {ALERTS} WHERE level = 'warning' AND event <> 'problem'
        GROUP BY 1, 2, 3, 4 ORDER BY min((attempt, step, timestamp)) LIMIT {MOST_LISTED}""",
        *((failure["attempt"], failure["step"]) if failure else ()),
    )


def _quantization(database: Database) -> list[Row]:
    """Worst first, by the noise's mean share: one lossless step would make a mean SNR infinite."""
    return database.rows(
        """SELECT name, plugin, any_value(format) AS format, any_value(bits) AS bits,
            -10 * if(max(share) = 0, '-inf'::DOUBLE, log10(greatest(avg(share), 1e-300))) AS snr_db,
            min(snr) AS worst_snr_db, arg_min(step, snr) AS worst_step,
            avg(clipped_fraction) AS clipped_fraction, avg(flushed_fraction) AS flushed_fraction
        FROM (
            SELECT *, snr_db AS snr, pow(10, -snr_db / 10) AS share
            FROM quant WHERE NOT isnan(snr_db) AND name IS NOT NULL
        ) GROUP BY name, plugin ORDER BY 5, name"""
    )
