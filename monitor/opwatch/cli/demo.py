"""`opwatch demo`."""

import shlex
import shutil
import sys
from contextlib import redirect_stderr
from os.path import relpath
from pathlib import Path

import opwatch
from opwatch.cli.script import Script

_FILES = Path(__file__).with_name("demo_files")


def demo() -> None:
    """Train a small, faulty model and show the finding."""
    print("Training a small model whose loss stays finite until a gradient turns NaN.", flush=True)
    try:
        # What the monitor says on stderr is this command's result.
        with redirect_stderr(sys.stdout), opwatch.Monitor(_FILES / "watch.yaml") as monitor:
            monitor.watch_loaders()
            # A copy that the user can open at the reported line, mend and run again.
            config = shutil.copyfile(_FILES / "watch.yaml", monitor.run_dir / "watch.yaml")
            script = shutil.copyfile(_FILES / "train.py", monitor.run_dir / "train.py")
            Script.from_path(str(script), []).execute()
    except opwatch.NonFiniteError:
        command = shlex.join(["opwatch", "run", "-c", relpath(config), relpath(script)])
        print(f"\nopwatch stopped the run before the bad update. To run it again:\n  {command}")
    else:
        raise opwatch.OpwatchError("the demo's fault went unnoticed; this is a bug in opwatch")
