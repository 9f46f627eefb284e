"""The `opwatch` command. Each command imports what it needs when it runs, so `--help` is quick."""

from __future__ import annotations

import re
import sys
from itertools import takewhile
from typing import Annotated

import typer

import opwatch
from opwatch.cli.check import check
from opwatch.cli.demo import demo
from opwatch.cli.devices import devices
from opwatch.cli.diff import diff
from opwatch.cli.plugins import plugins
from opwatch.cli.query import query
from opwatch.cli.report import report
from opwatch.cli.run import run
from opwatch.cli.serve import serve
from opwatch.cli.set import set_options
from opwatch.cli.status import BAD_CALL
from opwatch.cli.watch import watch
from opwatch.events.console import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
# Our options end at the script's name, so that the script's own may look like ours.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(check)
app.command()(plugins)
app.command()(devices)
app.command()(watch)
app.command()(serve)
app.command("set")(set_options)
app.command()(report)
app.command()(diff)
app.command()(query)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opwatch {opwatch.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A training monitor for PyTorch."""


def main(arguments: list[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    ranks = list(takewhile(re.compile(r"--local[-_]rank=\d+").fullmatch, words))
    try:
        # Not `app()`, which would leave typer's exception hook to the watched script.
        typer.main.get_command(app).main(words[len(ranks) :], prog_name="opwatch", obj=ranks)
    except opwatch.OpwatchError as error:
        say(str(error))
        sys.exit(BAD_CALL)
