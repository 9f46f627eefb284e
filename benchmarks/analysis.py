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

from opwatch.analysis.columns import COUNTS

TENSORS = 250
STEPS_IN_A_PART = 100
HEAD = {"schema_version": 1, "run_id": "0" * 32, "attempt": 0, "level": "info", "rank": 0}
TIME = "2026-01-02T03:04:05.678901+00:00"


def records(first_step: int, steps: int, parts_at: int) -> str:
    def noise(salt: int) -> str:
        return f"(hash(i, {salt}, step >= {parts_at}) / 2 ** 64)"

    rare = ("num_nan", "num_inf", "fp16_overflow", "fp8_overflow")
    counted = [
        f"({noise(n)} * {0 if c in rare else 9999})::BIGINT AS {c}" for n, c in enumerate(COUNTS)
    ]
    return f"""SELECT 1 AS schema_version, 0 AS attempt, i // {TENSORS} AS step, 0 AS rank,
        i % {TENSORS} AS position, 'module:transformer.h.' || position || '.mlp' AS name,
        'module' AS kind, 0::BIGINT AS call, true AS training, NULL::DOUBLE AS loss_scale,
        'bfloat16' AS dtype, [16, 1024, 768]::BIGINT[] AS shape, 12582912::BIGINT AS numel,
        -4 - {noise(10)} AS min, 4 + {noise(11)} AS max, {noise(12)} - 0.5 AS mean,
        1 + {noise(13)} AS std, 3000 + 999 * {noise(14)} AS l2, {", ".join(counted)},
        printf('%016x', hash(i, step >= {parts_at})) AS fingerprint, -20 AS histogram_start,
        [(hash(i, bin) % (2 << bin))::BIGINT FOR bin IN range(24)] AS histogram
        FROM range({first_step * TENSORS}, {(first_step + steps) * TENSORS}) AS numbers(i)"""


def write_run(folder: Path, steps: int, form: str, parts_at: int) -> None:
    (folder / "tensor_stats").mkdir(parents=True)
    head = HEAD | {"timestamp": TIME, "plugin": None}
    with duckdb.connect() as db, (folder / "events-000.jsonl").open("w") as log:
        print(json.dumps({"event": "start", **head, "step": 0}), file=log)
        for first in range(0, steps, STEPS_IN_A_PART):
            count = min(STEPS_IN_A_PART, steps - first)
            part = records(first, count, parts_at)
            if form == "parquet":
                path = folder / "tensor_stats" / f"stats-000-000-{first:06d}.parquet"
                db.execute(f"COPY ({part}) TO '{path}'")
            else:
                lines = f"""SELECT to_json(e) FROM (SELECT 'tensor_stats' AS event,
                    '{HEAD["run_id"]}' AS run_id, '{TIME}' AS timestamp, 'info' AS level,
                    'tensor_stats' AS plugin, * FROM ({part})) AS e"""
                for (line,) in db.execute(lines).fetchall():
                    print(line.replace('":', '": ').replace(",", ", "), file=log)
            for step in range(first, first + count):
                fields = {"step": step, "loss": 9 / (1 + step) ** 0.2, "duration_s": 0.1}
                print(json.dumps({"event": "step", **head, **fields}), file=log)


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
                write_run(a, steps, form, parts_at=steps)
                write_run(b, steps, form, parts_at=steps // 2)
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
