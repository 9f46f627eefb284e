"""Time and peak memory of `report --html` and `diff` on large runs, on two cores. Linux only.

    python benchmarks/analysis.py [--records 1000000 10000000] [--formats parquet events]

The runs are synthetic, in the formats that tensor_stats writes: 250 tensors a step, each with a
fingerprint and a histogram of 24 bins. The values are random, which is the worst case for the size
of the page. The second run parts from the first half-way. Ten million records as events take 17 GB.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opwatch.analysis.columns import COUNTS

TENSORS = 250
STEPS_IN_A_PART = 100
NAMES = pa.array([f"module:transformer.h.{index}.mlp" for index in range(TENSORS)])
HEAD = {"schema_version": 1, "run_id": "0" * 32, "attempt": 0, "level": "info", "rank": 0}
TIME = "2026-01-02T03:04:05.678901+00:00"


def records(first_step: int, steps: int, rng: np.random.Generator) -> pa.Table:
    count = steps * TENSORS
    step, position = np.divmod(np.arange(count) + first_step * TENSORS, TENSORS)
    same = {"schema_version": 1, "attempt": 0, "rank": 0, "kind": "module", "call": 0}
    same |= {"training": True, "dtype": "bfloat16", "shape": [16, 1024, 768], "numel": 12582912}
    same |= {"loss_scale": pa.scalar(None, pa.float64()), "histogram_start": -20}
    rare = ("num_nan", "num_inf", "fp16_overflow", "fp8_overflow")
    centres = {"min": -5, "max": 5, "mean": 0, "std": 1, "l2": 3500}
    bins = rng.integers(2 << np.arange(24), size=(count, 24))
    return pa.table(
        {name: pa.repeat(value, count) for name, value in same.items()}
        | {"step": step, "position": position, "name": NAMES.take(position)}
        | {name: rng.normal(at, abs(at or 1) / 8, count) for name, at in centres.items()}
        | {name: rng.integers(1 if name in rare else 9999, size=count) for name in COUNTS}
        | {"fingerprint": rng.bytes(8 * count).hex(" ", 8).split()}
        | {"histogram": pa.ListArray.from_arrays(np.arange(count + 1) * 24, bins.ravel())}
    )


def as_events(part: pa.Table) -> bytes:
    """With the spaces that Python's encoder writes."""
    lines = duckdb.sql(
        f"""SELECT replace(replace(to_json(e), '":', '": '), ',', ', ') || chr(10) FROM (
            SELECT 'tensor_stats' AS event, '{HEAD["run_id"]}' AS run_id, '{TIME}' AS timestamp,
                'info' AS level, 'tensor_stats' AS plugin, * FROM part
        ) AS e"""
    )
    return "".join(line for (line,) in lines.fetchall()).encode()


def write_runs(folders: list[Path], steps: int, form: str) -> None:
    rng, head = np.random.default_rng(0), HEAD | {"timestamp": TIME, "plugin": None}
    for first in range(0, steps, STEPS_IN_A_PART):
        count = min(STEPS_IN_A_PART, steps - first)
        events = [{"event": "start", **head, "step": 0}] * (first == 0) + [
            {"event": "step", **head, "step": step, "loss": (1 + step) ** -0.2, "duration_s": 0.1}
            for step in range(first, first + count)
        ]
        for folder in folders:
            (folder / "tensor_stats").mkdir(parents=True, exist_ok=True)
            if folder == folders[0] or first >= steps // 2:
                part = records(first, count, rng)
                logged = as_events(part) if form == "events" else b""
            if form == "parquet":
                path = folder / "tensor_stats" / f"stats-000-000-{first:06d}.parquet"
                pq.write_table(part, path, write_page_checksum=True)
            with (folder / "events-000.jsonl").open("ab") as log:
                log.write(logged + "".join(f"{json.dumps(each)}\n" for each in events).encode())


def measure(arguments: list[str], status: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB of a new process, which includes its start."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "opwatch", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    messages = process.stderr.read()
    _, code, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(code) == status, messages.decode()
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", default=["parquet", "events"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("| Format | Records | Command | Seconds | CPU seconds | Peak MiB | Page MB |")
    for form in options.formats:
        for count in options.records:
            with tempfile.TemporaryDirectory() as scratch:
                a, b, page = (Path(scratch, name) for name in ("a", "b", "page.html"))
                steps = count // TENSORS
                write_runs([a, b], steps, form)
                for call, status in (["report", a, "--html", page], 0), (["diff", a, b], 1):
                    runs = [measure([*map(str, call)], status) for _ in range(options.repeats)]
                    seconds, cpu, memory = zip(*runs, strict=True)
                    size = f"{page.stat().st_size / 1e6:.1f}" if status == 0 else ""
                    print(
                        f"| {form} | {count:,} | `{call[0]}` | {statistics.median(seconds):.1f} "
                        f"| {statistics.median(cpu):.1f} | {max(memory):.0f} | {size} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
