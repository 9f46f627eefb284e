"""Runs healthy programs with loop_check and without: it must warn of nothing and change no bit.

    python scripts/check_healthy.py [NAME...]

The programs are those of tests/helpers/healthy_programs.py. One of them downloads DistilGPT2.
"""

import contextlib
import gc
import io
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from helpers.healthy_programs import PROGRAMS, outcome

# Two of the examples make a NaN on purpose.
PLUGINS = {"nan_check": {"mode": "replay", "action": "warn"}, "spike_check": {}, "loop_check": {}}


def is_sound(name):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        plain, _ = outcome(name)
        gc.freeze()  # Otherwise the monitor's search for models walks every import.
        weights, events = outcome(name, {"run_dir": name, "decide": "late", "plugins": PLUGINS})
    bits = [[each.flatten().view(torch.uint8) for each in run] for run in (plain, weights)]
    is_same = all(torch.equal(*pair) for pair in zip(*bits, strict=True))
    warned = sum(each["level"] != "info" for each in events)
    print(f"{name}: {warned} warnings, {'the same' if is_same else 'OTHER'} weights", flush=True)
    for each in events:
        print(f"  {each['level']}: {each['message']}")
    return is_same and not warned


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results = [is_sound(name) for name in sys.argv[1:] or PROGRAMS]
    print(f"{sum(results)} of {len(results)} programs are sound")
    sys.exit(not all(results))
