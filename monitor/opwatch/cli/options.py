"""Options that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting, like plugins.nan_check.action=warn. May be repeated.",
    ),
]
RunDir = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or FOLDER@N for its attempt N.")
]
