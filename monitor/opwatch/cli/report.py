"""`opwatch report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from opwatch.cli.options import RunDir
from opwatch.errors import OpwatchError
from opwatch.events.console import say


def report(
    run_dir: RunDir,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
    html: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Also write a page with charts.")
    ] = None,
    bits: Annotated[
        float | None,
        typer.Option("--bits", metavar="N", help="From a sweep, give rules that average N bits."),
    ] = None,
) -> None:
    """Say what ran, and what went wrong first."""
    from opwatch.analysis.database import for_command
    from opwatch.analysis.folder import Folder
    from opwatch.analysis.report import page, text, verdict
    from opwatch.encoding import plain

    if html is not None and html.suffix in (".jsonl", ".parquet"):
        raise OpwatchError(f"--html would write a page over {html}; name a file like report.html")
    with for_command() as database, database.progress.shown():
        folder = Folder(database, run_dir, unneeded=page.UNNEEDED if html else verdict.UNNEEDED)
        folder.check(["stats"] if html else [])
        found = verdict.reach(folder, bits)
        content = page.render(folder, found) if html else b""
    print(json.dumps(plain(found), indent=2) if as_json else text.render(found))
    if html is not None:
        try:
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_bytes(content)
        except OSError as error:
            raise OpwatchError(f"cannot write {html}: {error.strerror}") from None
        say(f"wrote {html}")
