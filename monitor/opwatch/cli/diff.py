"""`opwatch diff`."""

import json
import math
import sys
from typing import Annotated

import typer

from opwatch.cli import status
from opwatch.errors import OpwatchError


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A run folder.")],
    second: Annotated[str | None, typer.Argument(metavar="B", help="Another one.")] = None,
    ranks: Annotated[bool, typer.Option("--ranks", help="Compare the ranks of A.")] = False,
    rtol: Annotated[
        float | None, typer.Option(metavar="X", help="Allow this share of a tensor's magnitude.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="X", help="Allow this absolute difference.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
) -> None:
    """Find where two runs, or the ranks of one, first differ.

    Exits with 0 if they are alike, 1 if not, and 2 if there is nothing to compare.
    """
    from opwatch.analysis.database import for_command
    from opwatch.analysis.diff import compare, text
    from opwatch.analysis.diff.result import Tolerance
    from opwatch.encoding import plain

    if ranks == (second is not None):
        raise OpwatchError("diff needs two run folders, or one with --ranks")
    for name, value in ("--rtol", rtol), ("--atol", atol):
        if value is not None and not 0 <= value < math.inf:
            raise OpwatchError(f"{name} must be a finite number from 0, not {value}")
    tolerance = Tolerance(rtol or 0.0, atol or 0.0, exact=rtol is None and atol is None)
    with for_command() as database, database.progress.shown():
        if second is None:
            found = compare.ranks(database, first, tolerance)
        else:
            found = compare.runs(database, first, second, tolerance)
    print(json.dumps(plain(found), indent=2) if as_json else text.render(found))
    if not found["alike"]:
        sys.exit(status.DIFFERENT)
