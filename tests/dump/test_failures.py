"""Kills, full disks and full queues: what is written stays readable, and training goes on."""

import signal
import threading
from pathlib import Path

import pytest

from helpers.dump_children import HEAD, dumped_ids, killed, out_of_room
from helpers.dump_support import batches, config, in_children, rows, train
from helpers.support import read_events
from opwatch_plugins.dump.parquet import ParquetFiles


@pytest.mark.parametrize("format", ["parquet", "text"])
@pytest.mark.parametrize("hangs", [False, True])
def test_sigkill_leaves_a_readable_prefix(format, hangs):
    assert in_children(killed, (format, hangs)) == [-signal.SIGKILL]
    ids = dumped_ids(format)
    assert len(ids) >= 160
    assert ids == list(range(len(ids)))


@pytest.mark.parametrize("format", ["parquet", "text"])
def test_a_full_disk_stops_the_dump_with_one_event(format):
    assert in_children(out_of_room, (format,)) == [0]
    (event,) = read_events("run", "dump_stopped")
    assert (event["reason"], "File too large" in event["message"]) == ("write_failed", True)
    assert len(read_events("run", "step")) == 7
    ids = dumped_ids(format)
    assert ids == list(range(max(len(ids), 8)))
    for path in Path("run/dump").iterdir():
        assert path.read_bytes().endswith(b"PAR1" if format == "parquet" else b"\n")


def test_a_folder_that_cannot_be_made_stops_the_dump():
    Path("run").mkdir()
    Path("run/dump").write_text("in the way")
    train(config(dump={"fields": HEAD}), batches(3))
    assert [event["reason"] for event in read_events("run", "dump_stopped")] == ["write_failed"]


@pytest.mark.parametrize("format", ["parquet", "text"])
def test_max_bytes_holds_across_attempts(format):
    settings = config(dump={"fields": HEAD, "params": ["*"], "format": format, "max_bytes": "30KB"})
    for attempt in range(2):
        train(settings, batches(30, size=100))
        size = sum(path.stat().st_size for path in Path("run/dump").rglob("*") if path.is_file())
        assert 15_000 < size <= 30_000
        stops = [
            (event["attempt"], event["reason"]) for event in read_events("run", "dump_stopped")
        ]
        assert stops == [(number, "max_bytes") for number in range(attempt + 1)]
    assert len(read_events("run", "step")) == 60


@pytest.mark.parametrize("when_full", ["wait", "drop"])
def test_a_slow_disk_slows_the_run_or_drops_and_counts(when_full, monkeypatch):
    gate, add = threading.Event(), ParquetFiles.add
    monkeypatch.setattr(ParquetFiles, "add", lambda *args: gate.wait(60) and add(*args))

    def data():
        if when_full == "wait":
            threading.Timer(0.3, gate.set).start()
        yield from batches(10)
        assert gate.is_set() == (when_full == "wait")
        gate.set()

    train(config(dump={"fields": HEAD, "queue_bytes": 1, "when_full": when_full}), data())
    (summary,) = read_events("run", "dump_summary")
    kept = 80 if when_full == "wait" else 8
    assert (len(rows()), summary["samples"], summary["dropped_samples"]) == (kept, kept, 80 - kept)
    assert len(read_events("run", "dump_dropped")) == (when_full == "drop")


def test_the_queues_bound_holds_within_a_steps_parameters(monkeypatch):
    gate, add = threading.Event(), ParquetFiles.add
    monkeypatch.setattr(ParquetFiles, "add", lambda *args: gate.wait(60) and add(*args))

    def data():
        yield from batches(1)
        gate.set()

    train(config(dump={"params": ["*"], "queue_bytes": 1, "when_full": "drop"}), data())
    (summary,) = read_events("run", "dump_summary")
    assert (len(rows("run/dump/_params")), summary["dropped_params"]) == (1, 3)
