"""SIGTERM, sent to real processes. Each case is a fork of one process that has imported torch."""

import asyncio
import ctypes
import gc
import linecache
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from signal import SIGTERM
from signal import signal as unpatched_signal

import pytest
import torch

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.recorded_runs import line, write_run
from helpers.support import read_events
from opwatch import termination
from opwatch.analysis.database import for_command
from opwatch.analysis.folder import Folder
from opwatch.analysis.state import state_of


def terminate():
    os.kill(os.getpid(), SIGTERM)


class InHook:
    action = None

    def __init__(self, config, context):
        pass

    @opwatch.hookimpl
    def on_step_end(self, step):
        if step.index == 4 and InHook.action:
            InHook.action()


def job(then, early=None):
    """Trains for five steps whose statistics stay buffered, and calls `then`."""
    termination.STUCK_S = termination.ENTER_S = 0.5
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    plugins = {"tensor_stats": {"format": "parquet", "flush_seconds": 999}, "hook": {"use": InHook}}
    if early:
        signal.signal(SIGTERM, early)
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model, optimizer) as monitor:
        for batch in monitor.batches(torch.ones(5, 3, 2)):
            model(batch).sum().backward()
            optimizer.step()
        then()


def note(*_):
    with Path("handled").open("a") as file:
        file.write("x")


def wait():
    """In short sleeps, since Python sleeps through a signal that comes just as a sleep begins."""
    for _ in range(600):
        time.sleep(0.1)


def no_handler():
    job(lambda: (terminate(), wait()))


def inside_a_hook():
    InHook.action = terminate
    job(wait)


def hang():
    """A mutex that is locked twice never gives way to a signal, like a hung collective."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    threading.Timer(0.1, terminate).start()
    libc.pthread_mutex_lock(mutex)


def stuck_in_c():
    job(hang)


def stuck_inside_a_hook():
    InHook.action = hang
    job(wait)


def early_handler_goes_on():
    def then():
        terminate()
        assert Path("handled").exists()
        assert list(Path("run").glob("*/*.parquet"))

    job(then, early=note)
    assert signal.getsignal(SIGTERM) is note


def handler_inside_a_hook():
    InHook.action = terminate
    job(wait, early=lambda *_: (note(), sys.exit(7)))


def late(handler):
    def then():
        assert signal.getsignal(SIGTERM) == signal.signal(SIGTERM, handler) == signal.SIG_DFL
        terminate()
        wait()

    job(then)


def late_handler_leaves_at_once():
    late(lambda *_: (note(), os._exit(7)))


def late_handler_dies_by_default():
    late(lambda *_: (note(), signal.signal(SIGTERM, signal.SIG_DFL), terminate()))


def handler_that_calls_the_one_before():
    def then():
        before = unpatched_signal(SIGTERM, lambda *args: (before(*args), note()))
        terminate()

    job(then)


def handler_of_asyncio():
    async def main():
        asyncio.get_running_loop().add_signal_handler(SIGTERM, note)
        terminate()
        await asyncio.sleep(0.1)

    job(lambda: asyncio.run(main()))


def ignored():
    job(terminate, early=signal.SIG_IGN)


def only_children_are_terminated():
    def then():
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=wait)
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -SIGTERM
        time.sleep(2 * termination.STUCK_S)

    job(then)


# The exit status, the error of `end`, how often the script's handler ran, and whether it was told.
CASES = {
    no_handler: (-SIGTERM, "SIGTERM", 0, True),
    inside_a_hook: (-SIGTERM, "SIGTERM", 0, True),
    stuck_in_c: (-SIGTERM, "SIGTERM", 0, True),
    stuck_inside_a_hook: (-SIGTERM, "SIGTERM", 0, False),
    early_handler_goes_on: (0, None, 1, True),
    handler_inside_a_hook: (7, "SIGTERM", 1, True),
    late_handler_leaves_at_once: (7, "SIGTERM", 1, True),
    late_handler_dies_by_default: (-SIGTERM, "SIGTERM", 1, True),
    handler_that_calls_the_one_before: (0, None, 1, True),
    handler_of_asyncio: (0, None, 1, True),
    ignored: (0, None, 0, False),
    only_children_are_terminated: (0, None, 0, False),
}


def run_cases(rank, world):
    import pandas  # noqa: F401 (else each case would import it)

    for name in "RANK", "WORLD_SIZE", "MASTER_PORT":
        del os.environ[name]
    statuses = {}
    for case in CASES:
        os.chdir(Path(case.__name__).mkdir() or case.__name__)
        process = multiprocessing.get_context("fork").Process(target=case)
        process.start()
        process.join(30)
        statuses[case.__name__] = process.exitcode
        process.kill()
        os.chdir("..")
    return statuses


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sigterm"))
        return folder, run_ranks(1, run_cases, backend=None)[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_sigterm(ended, case):
    import pyarrow.parquet as pq

    folder, (status, error, handled, told) = ended[0] / case.__name__, CASES[case]
    assert ended[1][case.__name__] == status
    events = read_events(folder / "run")
    assert [event["error"] for event in events if event["event"] == "end"] == [error]
    assert events[-1]["event"] == "end"
    assert (events[-1]["source"] is None) == (error is None)
    if case in (stuck_in_c, stuck_inside_a_hook):
        file, number = events[-1]["source"].rsplit(":", 1)
        assert linecache.getline(file, int(number)).strip() == "libc.pthread_mutex_lock(mutex)"
    assert any(event["event"] == "sigterm" for event in events) == told
    assert sum(file.stat().st_size for file in folder.glob("handled")) == handled
    if case is not stuck_inside_a_hook:
        steps = pq.read_table(folder / "run/tensor_stats")["step"].to_pylist()
        assert set(steps) == set(range(5))


def test_the_monitor_leaves_signals_as_they_were():
    def state():
        return signal.signal, signal.getsignal(SIGTERM), len(list(Path("/dev/fd").iterdir()))

    gc.collect()  # garbage may hold files open
    before, threads = state(), set(threading.enumerate())
    with opwatch.Monitor({"plugins": {}}):
        assert signal.getsignal(SIGTERM) == before[1]
    assert state() == before
    assert set(threading.enumerate()) <= threads
    assert signal.set_wakeup_fd(-1) == -1


@pytest.mark.parametrize(
    ("other", "status"), [("SIGTERM", "interrupted"), ("KeyError: 'x'", "failed")]
)
def test_a_terminated_rank_does_not_hide_one_that_failed(other, status):
    write_run("run", [line("end", error="SIGTERM"), line("end", rank=1, error=other)])
    with for_command() as database:
        state = state_of(Folder(database, "run"))
    assert (state.status, state.error) == (status, other)
