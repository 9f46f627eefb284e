"""Times variants of a workload in turns, so that a drifting clock favours none."""

import io
import statistics
import tempfile
import time
from contextlib import contextmanager, nullcontext, redirect_stderr

import torch

import opwatch


def unwatched(workload):
    return nullcontext()


def watched(config, package=opwatch):
    """The variant that runs under a monitor of `config`, in a run folder that is thrown away."""

    @contextmanager
    def variant(workload):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"run_dir": folder, **config}
            monitor = package.Monitor(settings, workload.model, workload.optimizer)
            with redirect_stderr(io.StringIO()):  # only the greeting; warnings still show
                monitor.__enter__()
            try:
                yield monitor
            finally:
                monitor.__exit__(None, None, None)

    variant.config = config
    return variant


def beside(package, variants):
    """With an earlier version's `package`, each watched variant is followed by its twin there."""
    both = {}
    for name, variant in variants.items():
        both[name] = variant
        if package and hasattr(variant, "config"):
            both[f"{name}, {package.__version__}"] = watched(variant.config, package)
    return both


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_a_step(workload, variant, steps, warm_up):
    """`variant(workload)` is a context manager. If it gives a monitor, batches go through that."""
    with variant(workload) as monitor:
        batches = [workload.batch] * (warm_up + steps)
        if hasattr(monitor, "batches"):
            batches = monitor.batches(batches)
        for number, batch in enumerate(batches):
            if number == warm_up:
                start = now()
            workload.step(batch)
        return (now() - start) / steps


def interleaved(workload, variants, rounds=3, steps=6, warm_up=2):
    """The median over rounds of each variant's seconds a step, by name."""
    times = {name: [] for name in variants}
    for _ in range(rounds):
        for name, variant in variants.items():
            times[name].append(seconds_a_step(workload, variant, steps, warm_up))
    return {name: statistics.median(each) for name, each in times.items()}


def show(title, times, digits=1):
    """Each variant's throughput against that of the first."""
    base = next(iter(times.values()))
    print(title)
    for name, seconds in times.items():
        print(f"  {name:36} {seconds * 1000:9.{digits}f} ms  {base / seconds:.3f}", flush=True)
