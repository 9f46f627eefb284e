"""`opwatch set`."""

from typing import Annotated

import typer

from opwatch.cli.options import RunDir


def set_options(
    run_dir: RunDir,
    overrides: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=VALUE...",
            help="As for --set, like plugins.tensor_stats.every_steps=10. "
            "plugins.KEY=off removes a plugin.",
        ),
    ],
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for the job.")
    ] = 300,
) -> None:
    """Add, change or remove an observing plugin in a running job."""
    from opwatch.changes.command import change

    change(run_dir, overrides, timeout, typer.echo)
