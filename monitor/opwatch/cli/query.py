"""`opwatch query`."""

import sys
from typing import Annotated

import typer

from opwatch.cli.options import RunDir
from opwatch.errors import OpwatchError
from opwatch.events.console import say
from opwatch.text import inline


def query(
    run_dir: RunDir,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="A query in DuckDB's SQL.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list instead.")] = False,
) -> None:
    """Run SQL over a run's logs.

    The views are events, steps, findings, problems, samples, stats, quant, balance, fields
    and params.
    `DESCRIBE stats` lists a view's columns.
    """
    from opwatch.analysis import output
    from opwatch.analysis.database import for_command
    from opwatch.analysis.run import VIEWS, open_views, views_named

    if as_csv and as_json:
        raise OpwatchError("choose one of --csv and --json")
    write = output.write_csv if as_csv else output.write_json if as_json else output.write_table
    with for_command(bounded=False) as database:
        connection = database.connection
        if not connection.extract_statements(sql):
            raise OpwatchError(f"the query is empty; the views are {', '.join(VIEWS)}")
        with database.progress.shown() as progress:
            folder = open_views(database, run_dir)
            folder.check(views_named(sql))
            connection.execute("SET enable_progress_bar = true")
            progress.stage("running the query", lambda: connection.query_progress() / 100)
            result = connection.execute(sql)
            if to_file := not sys.stdout.isatty():  # on a terminal the rows are the progress
                write(result, sys.stdout)
        if not to_file:
            write(result, sys.stdout)
        for notice in folder.notices():
            say(f"warning: {inline(notice)}")
