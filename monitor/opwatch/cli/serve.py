"""`opwatch serve`."""

import signal
from contextlib import closing, suppress
from typing import Annotated

import typer

from opwatch.cli.options import RunDir
from opwatch.text import inline


def serve(
    run_dir: RunDir,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes a free one.")
    ] = 8642,
) -> None:
    """Serve the report's page on this machine, and keep it current."""
    from opwatch.analysis.live.server import LivePage, Server

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder goes
    with (
        suppress(KeyboardInterrupt),
        closing(LivePage(run_dir)) as live,
        Server(live, port) as server,
    ):
        print(f"Serving {inline(run_dir)} at {server.url} until Ctrl-C", flush=True)
        server.serve_forever()
