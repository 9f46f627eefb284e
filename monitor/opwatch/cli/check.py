"""`opwatch check`."""

import json
from typing import Annotated

import typer

from opwatch.cli.options import Overrides
from opwatch.errors import OpwatchError
from opwatch.text import printable


def check(
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="A YAML config.")] = None,
    overrides: Overrides = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema of configs, for editors.")
    ] = False,
) -> None:
    """Validate a config, with its plugins' options."""
    from opwatch.config import load_config
    from opwatch.config.schema import config_schema

    if file is None and (overrides or not schema):
        raise OpwatchError("check needs a config FILE, or --schema")
    config = None if file is None else load_config(file, overrides or ())
    if schema:
        print(json.dumps(config_schema(), indent=2))
    elif config is not None:
        print(printable(f"{file} is valid; plugins: {', '.join(config.plugins) or 'none'}"))
