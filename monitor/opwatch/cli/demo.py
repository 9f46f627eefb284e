"""`opwatch demo`."""

import shlex
import shutil
import sys
from contextlib import redirect_stderr
from os.path import relpath
from pathlib import Path

import opwatch
from opwatch.cli.script import Script

_SCRIPT = Path(__file__).with_name("demo_files") / "train.py"


def demo() -> None:
    """Train a small model with a loop bug, a bad sample and a NaN, and show the findings."""
    print("Training a small model with a bug in its loop, a bad sample and a NaN.", flush=True)
    try:
        # What the monitor says on stderr is this command's result.
        with redirect_stderr(sys.stdout), opwatch.Monitor() as monitor:
            monitor.watch_loaders()
            # A copy that the user can open at the reported lines, mend and run again.
            script = shutil.copyfile(_SCRIPT, monitor.run_dir / "train.py")
            Script.from_path(str(script), []).execute()
    except opwatch.NonFiniteError:
        command = shlex.join(["opwatch", "run", relpath(script)])
        print(f"\nopwatch stopped the run before the bad update. To run it again:\n  {command}")
    else:
        raise opwatch.OpwatchError("the demo's fault went unnoticed; this is a bug in opwatch")
