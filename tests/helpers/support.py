"""The root of the repository, and the events of a run."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def _refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def read_events(run_dir, event=None):
    """Every event of a run folder, rank by rank, or only those named `event`."""
    events = [
        json.loads(line, parse_constant=_refuse_constant)
        for path in sorted(Path(run_dir).glob("events-*.jsonl"))
        for line in path.read_text(encoding="utf-8").splitlines()
    ]
    return [e for e in events if event in (None, e["event"])]


def hide_folders(files, scratch):
    """A recorded sample names /project, and not the folders in which it was made."""
    for file in files:
        text = file.read_text(encoding="utf-8")
        for folder in Path(scratch).resolve(), ROOT / "tests/formats":
            text = text.replace(str(folder), "/project")
        file.write_text(text, encoding="utf-8")
