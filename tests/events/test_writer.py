import dataclasses
import errno
import json
import os
import resource
import shutil
import threading
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pydantic
import pytest
import structlog
import torch

from helpers.support import read_events
from opwatch import ConfigError
from opwatch.events import folder
from opwatch.events.writer import EventLog
from opwatch.finding import Finding

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def log():
    log = EventLog(Path("run"), step=lambda: 7)
    yield log
    log.close()


def one_event(run_dir):
    log = EventLog(run_dir, step=lambda: 0)
    log.logger(None).info("step")
    log.close()
    return log


def test_a_line_has_the_common_fields_and_is_written_at_once(log):
    log.logger("mine").bind(layer="a").info("seen", count=3)
    (event,) = read_events("run")
    assert datetime.fromisoformat(event.pop("timestamp")).tzinfo == UTC
    assert event == {
        "event": "seen",
        "schema_version": 1,
        "run_id": log.run_id,
        "attempt": 0,
        "level": "info",
        "rank": 0,
        "step": 7,
        "plugin": "mine",
        "layer": "a",
        "count": 3,
    }


def test_only_the_step_can_be_overridden(log):
    log.logger("mine").info("seen", step=2, rank=5, level="high", attempt=0)
    (event,) = read_events("run")
    assert (event["step"], event["rank"], event["level"]) == (2, 0, "info")
    assert (event["rank_"], event["level_"]) == (5, "high")
    assert "attempt_" not in event


def test_any_value_becomes_strict_json(log):
    class Model(pydantic.BaseModel):
        worst: float

    loop = []
    loop.append(loop)
    pairs = [
        ((NAN, INF, -INF, 1.5), ["nan", "inf", "-inf", 1.5]),
        ({1: {"a": [NAN]}}, {"1": {"a": ["nan"]}}),
        (torch.tensor(INF, requires_grad=True), "inf"),
        (torch.tensor([[1, NAN]], dtype=torch.bfloat16), [[1, "nan"]]),
        ([np.float32("nan"), np.float64("-inf"), np.int64(3)], ["nan", "-inf", 3]),
        ([torch.float16, torch.Size([2]), torch.device("cpu")], ["float16", [2], "cpu"]),
        (Model(worst=NAN), {"worst": "nan"}),
        (dataclasses.make_dataclass("Pair", ["a"])(INF), {"a": "inf"}),
        ([Path("a/b"), {"y", "x"}, b"\xff", 1j], ["a/b", ["x", "y"], "\\xff", "1j"]),
        (ValueError("no"), "ValueError: no"),
        ("é\n\u2028\0", "é\n\u2028\0"),
    ]
    meta = torch.empty(1, device="meta")
    log.logger("mine").info("all", values=[given for given, _ in pairs], loop=loop, meta=meta)
    (event,) = read_events("run")
    assert event["values"] == [written for _, written in pairs]
    assert "meta" in event["meta"]


def test_stderr_shows_the_start_warnings_and_errors(log, capsys):
    log.logger(None).info("start", config={"plugins": {"mine": {}, "other": {}}})
    log.logger(None).info("step", loss=1.0)
    log.logger("mine").warning("odd", message="[red]\x1b[2Jtext\nmore")
    log.logger(None).error("bad", count=2)
    assert capsys.readouterr() == (
        "",
        f"opwatch: watching with mine, other; events go to {log.run_dir}\n"
        "opwatch: warning (mine, step 7): [red]\\x1b[2Jtext\nmore\n"
        "opwatch: error (step 7): bad count=2\n",
    )


def test_the_applications_structlog_is_left_alone(log):
    log.logger(None).info("before")
    assert not structlog.is_configured()
    with structlog.testing.capture_logs() as captured:
        log.logger(None).info("during")
    structlog.reset_defaults()
    assert captured == []
    assert [event["event"] for event in read_events("run")] == ["before", "during"]


def test_a_muted_plugin_logs_nothing(log):
    log.muted.add("mine")
    log.logger("mine").error("dropped")
    log.logger("other").info("kept")
    assert [event["event"] for event in read_events("run")] == ["kept"]


def test_threads_keep_their_lines_whole(log):
    def write(thread):
        for n in range(100):
            log.logger("mine").info("seen", n=thread * 100 + n, filler="x" * 9000)

    threads = [threading.Thread(target=write, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(event["n"] for event in read_events("run")) == list(range(400))


def test_each_run_gets_a_new_folder_by_default(tmp_path):
    first, second = one_event(None), one_event(None)
    assert set(tmp_path.glob("runs/*")) == {first.run_dir, second.run_dir}
    assert first.run_id != second.run_id


def test_changing_directory_does_not_move_the_folder(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "run")
    log.logger(None).info("step")
    assert len(read_events(tmp_path / "run")) == 1


@pytest.mark.parametrize("keep_ledger", [True, False])
def test_reuse_appends_under_a_higher_attempt(keep_ledger):
    first, _ = one_event(Path("run")), one_event(Path("run"))
    events = Path("run/events-000.jsonl")
    before = events.read_bytes() + b'{"event": "cut of'
    events.write_bytes(before)
    if not keep_ledger:
        Path("run/attempts.jsonl").unlink()
    one_event(Path("run"))
    assert events.read_bytes().startswith(before + b"\n")
    last = json.loads(events.read_text().splitlines()[-1])
    assert (last["attempt"], last["run_id"]) == (2, first.run_id)


def test_runs_at_once_never_share_an_attempt():
    threads = [threading.Thread(target=one_event, args=(Path("run"),)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    events = read_events("run")
    assert sorted(event["attempt"] for event in events) == list(range(8))
    assert len({event["run_id"] for event in events}) == 1


def test_a_folder_that_cannot_be_used():
    Path("file").touch()
    with pytest.raises(ConfigError, match=r"run_dir: cannot use .*file .*: it is a file"):
        one_event(Path("file"))
    with pytest.raises(ConfigError, match="Not a directory"):
        one_event(Path("file/below"))
    Path("newer").mkdir()
    Path("newer/attempts.jsonl").write_text('{"schema_version": 2}\n')
    with pytest.raises(ConfigError, match="version 2, from a newer opwatch"):
        one_event(Path("newer"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_is_full_from_the_start(capsys):
    Path("run").mkdir()
    for name in ("events-000.jsonl", "attempts.jsonl"):
        Path("run", name).symlink_to("/dev/full")
    log = EventLog(Path("run"), step=lambda: 0)
    for _ in range(3):
        log.logger(None).info("step")
    log.logger("mine").error("nonfinite", message="still shown")
    log.close()
    warning, finding = capsys.readouterr().err.splitlines()
    assert "events-000.jsonl: No space left on device" in warning
    assert "still shown" in finding


def test_a_disk_that_fills_and_is_freed(log, capsys):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        for n in range(10):
            log.logger(None).info("step", step=n)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    log.logger(None).info("step", step=10)
    *kept, lost, last = read_events("run")
    assert [event["step"] for event in kept] == list(range(len(kept)))
    assert (lost["event"], lost["count"], last["step"]) == ("events_lost", 10 - len(kept), 10)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    for function in "flock", "lockf":
        monkeypatch.setattr(f"fcntl.{function}", refuse)
    Path("run").mkdir()
    Path("run/.attempts.lock").touch()  # as the first release leaves it
    test_runs_at_once_never_share_an_attempt()


def test_a_rank_that_was_killed_at_the_ledger_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(folder, "ABANDONED_S", 0.1)
    Path("run").mkdir()
    Path("run/.attempts.busy").write_text("1\nanother-machine\n")
    assert one_event(Path("run")).attempt == 0


@pytest.mark.parametrize(
    "remove",
    [
        lambda: shutil.rmtree("run"),
        lambda: Path("run").rename("trash"),
        lambda: Path("run/events-000.jsonl").unlink(),
    ],
)
def test_a_deleted_log_begins_again(log, capsys, remove):
    log.logger(None).info("start", script="train.py")
    log.logger(None).info("step", step=0)
    remove()
    log.logger("mine").info("seen", step=1)
    log.logger(None).info("step", step=1)
    events = read_events("run")
    assert [event["event"] for event in events] == ["start", "log_restarted", "seen", "step"]
    assert events[0]["script"] == "train.py"
    assert capsys.readouterr().err.count("events-000.jsonl was deleted or moved") == 1
    later = one_event(Path("run"))
    assert (later.attempt, later.run_id) == (1, log.run_id)


def test_a_run_that_moved_into_a_deleted_folder_keeps_its_attempt(log):
    log.logger(None).info("step")
    shutil.rmtree("run")
    one_event(Path("run"))
    log.logger(None).info("step")
    seen = [(event["event"], event["attempt"]) for event in read_events("run")]
    assert seen == [("step", 0), ("log_restarted", 1), ("step", 1)]


def test_a_line_feed_in_an_id_or_a_name_stays_on_its_line(capsys):
    name = "a\nb"
    log = EventLog(Path(name), step=lambda: 0)
    log.logger(None).info("start")
    mine = log.logger("mine")
    mine.warning("odd", message=f"{name} is slow", found={"names": [name]})
    mine.warning(name, module=name)
    finding = Finding(step=0, rank=0, phase="input", kind="nan", tensor=name, samples=[name])
    mine.error("nonfinite", message=str(finding))
    mine.warning("odd", message="x\nopwatch: not from us")
    log.close()
    *lines, _, posing = capsys.readouterr().err.splitlines()
    assert [r"a\nb" in line for line in lines] == [True] * 6
    assert posing.startswith(" ")
