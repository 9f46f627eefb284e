"""How long `opwatch watch` and `opwatch serve` take to refresh a large run, on two cores.

    python benchmarks/live.py [--records 1000000] [--formats parquet events steps]

The runs are those of benchmarks/analysis.py; `steps` has step events in place of statistics. Before
each refresh the run grows by ten steps. For `serve` the time is that of making the page's content.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from analysis import HEAD, STEPS_IN_A_PART, TENSORS, TIME, as_events, records
from opwatch.analysis.live.server import LivePage
from opwatch.analysis.live.terminal import Watcher

GROWTH = 10


class GrowingRun:
    def __init__(self, folder: Path, form: str) -> None:
        self.folder, self.form, self.steps = folder, form, 0
        self.rng, self.part = np.random.default_rng(0), []
        (folder / "tensor_stats").mkdir()

    def grow(self, count: int) -> None:
        head = HEAD | {"event": "step", "timestamp": TIME, "plugin": None, "data_wait_s": 0.01}
        steps = range(self.steps, self.steps + count)
        noise = self.rng.uniform(0.9, 1.1, (count, 2)).tolist()
        events = (
            head | {"step": step, "loss": a * (1 + step) ** -0.2, "duration_s": b / 10}
            for step, (a, b) in zip(steps, noise, strict=True)
        )
        with (self.folder / "events-000.jsonl").open("ab") as log:
            if self.form == "events":
                log.write(as_events(records(self.steps, count, self.rng)))
            log.write("".join(f"{json.dumps(each)}\n" for each in events).encode())
        if self.form == "parquet":  # the last file is written again until it is full
            number, filled = divmod(self.steps, STEPS_IN_A_PART)
            self.part = [*(self.part if filled else ()), records(self.steps, count, self.rng)]
            path = self.folder / "tensor_stats" / f"stats-000-000-{number:06d}.parquet"
            pq.write_table(pa.concat_tables(self.part), path, write_page_checksum=True)
        self.steps += count


def timed(call: Callable[[], object]) -> tuple[float, float]:
    began, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - began, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["parquet", "events", "steps"])
    parser.add_argument("--refreshes", type=int, default=12)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("| Records as | Command | First reading | Median refresh | Slowest | Median CPU time |")
    for form in options.formats:
        with tempfile.TemporaryDirectory() as scratch:
            run = GrowingRun(Path(scratch), form)
            while run.steps < options.records // (1 if form == "steps" else TENSORS):
                run.grow(STEPS_IN_A_PART)
            with closing(Watcher(scratch)) as watcher, closing(LivePage(scratch)) as page:
                for command, refresh in ("watch", watcher.refresh), ("serve", page.current):
                    first, times = timed(refresh)[0], []
                    for _ in range(options.refreshes):
                        run.grow(GROWTH)
                        times.append(timed(refresh))
                    seconds, cpu = zip(*times, strict=True)
                    figures = (
                        first,
                        statistics.median(seconds),
                        max(seconds),
                        statistics.median(cpu),
                    )
                    cells = [form, f"`{command}`", *(f"{figure:.2f}" for figure in figures)]
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
