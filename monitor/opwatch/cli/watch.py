"""`opwatch watch`."""

from contextlib import suppress

from opwatch.cli.options import RunDir


def watch(run_dir: RunDir) -> None:
    """Follow a run in the terminal, until it ends or is dead."""
    from opwatch.analysis.live import terminal

    with suppress(KeyboardInterrupt):
        terminal.watch(run_dir)
