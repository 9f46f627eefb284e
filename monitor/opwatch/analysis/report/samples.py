"""The samples with the highest losses of the run, each against the samples around it in time."""

from __future__ import annotations

from collections.abc import Iterator

from opwatch.analysis.database import Row
from opwatch.analysis.folder import Folder
from opwatch.analysis.wording import aligned, counted, one_line

MOST_LISTED = 100
_FEWEST_COMPARED = 128  # samples; steps with fewer are taken together
_BAD = 0.95  # the quantile above which a loss counts as bad


def worst(folder: Folder) -> list[Row]:
    """Those that were bad each time come first. One that has only a row is left out."""
    folder.check(["samples"])
    database = folder.database
    (each,) = database.column("SELECT count(*) / greatest(count(DISTINCT step), 1) FROM samples")
    if not each:
        return []
    return database.rows(
        f"""WITH known AS (
            SELECT *, step // {max(round(_FEWEST_COMPARED / each), 1)} AS stretch
            FROM samples WHERE isfinite(loss)
        ), levels AS (
            SELECT plugin, stretch, median(loss) AS usual, quantile_cont(loss, {_BAD}) AS high
            FROM known GROUP BY ALL
        ), visits AS (
            -- A packed sample is as bad as its worst document.
            SELECT id, if(id IS NULL, dataset_index, NULL) AS unnamed, step,
                any_value(dataset_index) AS dataset_index, max(loss) AS loss,
                arg_max(usual, loss) AS usual, bool_or(loss > high) AS is_bad,
                max((loss - usual) / nullif(high - usual, 0)) AS excess
            FROM known JOIN levels USING (plugin, stretch)
            WHERE id NOT NULL OR dataset_index NOT NULL GROUP BY 1, 2, 3
        )
        SELECT id, any_value(dataset_index) AS dataset_index, count(*) AS seen,
            count(*) FILTER (is_bad) AS bad, arg_max(step, excess) AS step,
            arg_max(loss, excess) AS loss, arg_max(usual, excess) AS usual_loss
        FROM visits WHERE excess NOT NULL GROUP BY id, unnamed HAVING bad > 0
        ORDER BY seen > 1 AND bad = seen DESC, avg(excess) DESC, id, unnamed LIMIT {MOST_LISTED}"""
    )


def cells(sample: Row) -> list[str]:
    index, seen = sample["dataset_index"], sample["seen"]
    names = [sample["id"], None if index is None else f"index {index}"]
    times = f"bad in {sample['bad']:,} of {counted(seen, 'visit')}"
    return [
        one_line(", ".join(name for name in names if name is not None), 80),
        f"loss {sample['loss']:.4g} at step {sample['step']}",
        f"usual {sample['usual_loss']:.4g}",
        "seen once" if seen == 1 else times,
    ]


def lines(samples: list[Row], shown: int) -> Iterator[str]:
    if samples:
        yield "Samples with the highest loss"
        yield from aligned([["", *cells(each)] for each in samples[:shown]])
