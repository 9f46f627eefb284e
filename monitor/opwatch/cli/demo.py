"""`opwatch demo`."""

import shutil
from pathlib import Path

import opwatch
from opwatch.cli.script import Script

_FILES = Path(__file__).with_name("demo_files")


def demo() -> None:
    """Train a small, faulty model and show the finding."""
    print("Training a small model whose loss stays finite until a gradient turns NaN.", flush=True)
    try:
        with opwatch.Monitor(_FILES / "watch.yaml") as monitor:
            monitor.watch_loaders()
            # A copy that the user can open at the reported line, mend and run again.
            config = shutil.copyfile(_FILES / "watch.yaml", monitor.run_dir / "watch.yaml")
            script = shutil.copyfile(_FILES / "train.py", monitor.run_dir / "train.py")
            Script.from_path(str(script), []).execute()
    except opwatch.NonFiniteError as error:
        print(f"\nopwatch stopped the run before the bad update:\n\n{error.finding}\n")
        print(f"To run it again:\n  opwatch run -c {config} {script}")
    else:
        raise opwatch.OpwatchError("the demo's fault went unnoticed; this is a bug in opwatch")
