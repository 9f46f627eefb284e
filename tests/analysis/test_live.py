"""`opwatch watch` and `opwatch serve`. The served page itself is in test_page.py."""

import base64
import json
import os
import pty
import random
import re
import shutil
import subprocess
import sys
import zlib
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import pytest

from helpers.live_runs import served
from helpers.recorded_runs import HOSTILE, STATS, line, record, step_line, train, write_run
from opwatch.analysis import event_blocks, store
from opwatch.analysis.live.server import LivePage
from opwatch.analysis.live.terminal import Watcher
from opwatch.analysis.report import layers, lines, series

JOB = """
import sys
from pathlib import Path
from opwatch.events.writer import EventLog

log = EventLog(Path("run"), lambda: 0).logger(None)
log.info("start")
log.info("step", step=7, loss=0.5, duration_s=0.1)
print(flush=True)
sys.stdin.read()
"""
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from opwatch.cli import main; main()"


@pytest.fixture
def watch():
    """Refreshes a watcher of the folder `run`. Gives its news and its status as text."""
    write_run("run", [line("start", timestamp=ago(0))])
    with closing(Watcher("run")) as watcher:

        def watch():
            update = watcher.refresh()
            return [text.plain for text in update.news], "\n".join(update.status)

        yield watch


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()


def test_the_status_of_several_ranks(watch):
    events = [
        step_line(step, 9 - step / 20, rank=rank, duration_s=seconds, data_wait_s=waited)
        for step in range(150)
        for rank, (seconds, waited) in enumerate([(0.1, 0.0), (0.2, 0.1), (0.1, None)])
    ]
    write_run("run", [line("start", world_size=3), *events])
    status = watch()[1]
    assert status.startswith("run is running\n  step     149,")
    assert re.search(r"loss     1\.55  █.*▁  from 6\.5", status)
    assert "200 ms a step, 33% of it waiting for data, most on rank 1 with 50%" in status
    assert "slowest  rank 1, at 200 ms a step: 100% more than the others" in status
    write_run("run", [step_line(step, rank=rank) for step in range(150, 300) for rank in (0, 1)])
    status = watch()[1]
    assert "rank 2, which is only at step 149" in status
    assert "waiting" not in status


def test_each_alert_is_shown_once_as_it_comes(watch):
    assert watch()[0] == []
    problem = {"message": "Odd.", "advice": "Drop it.", "samples": [HOSTILE], "named_by": "id"}
    events = [line("problem", 2, plugin="p", **problem), line("quiet", 2, plugin="p")]
    events += [line("nonfinite", 3, plugin="n", level="error", message="NaN\n  module   head")]
    write_run("run", events)
    shown, finding = watch()[0]
    first, samples, advice = shown.splitlines()
    assert (first, advice) == ("info (p, step 2): Odd.", "  advice   Drop it.")
    assert samples.isprintable()
    assert samples.endswith(r"\n%{x}")
    assert finding == "error (n, step 3): NaN\n  module   head"
    assert watch()[0] == []

    flood = [line("slow", step, level="warning") for step in range(100)]
    write_run("run", [line("stuck", level="error"), *flood])
    news = watch()[0]
    assert news[:2] == ["(81 more warnings; opwatch query has all)", "error (step 0): stuck"]


def test_a_problem_of_several_ranks_is_shown_once(watch):
    write_run("run", [line("start", world_size=3)])
    problem = {"level": "warning", "plugin": "p", "kind": "divergence"}
    write_run("run", [line("problem", 7, rank, message=f"Up {rank}", **problem) for rank in (0, 1)])
    news, status = watch()
    assert news[0] == "warning (p, rank 0, step 7): Up 0 [divergence]"
    assert all(each.startswith("note:") for each in news[1:])
    assert "verdict  The run diverged at step 7, and has 1 problem: divergence." in status
    write_run("run", [line("problem", 7, 2, message="Up 2", **problem)])
    assert watch()[0] == []


def test_only_whole_new_lines_are_read(watch, monkeypatch):
    watch()
    read, split = [], event_blocks._lines
    monkeypatch.setattr(event_blocks, "_lines", lambda block: read.append(block) or split(block))
    text = json.dumps(step_line(5)) + "\n"
    for part, words in (text[:40], "none has ended"), (text[40:], "step     5"), ("", "step     5"):
        with Path("run/events-000.jsonl").open("a") as file:
            file.write(part)
        news, status = watch()
        assert (news, words in status) == ([], True)
    assert [block.stop - block.start for block in read] == [len(text)]


def test_a_folder_that_is_deleted_and_used_again(watch):
    write_run("run", [step_line(5)])
    watch()
    shutil.rmtree("run")
    assert [watch()[1].split()[0] for _ in range(2)] == ["waiting:"] * 2
    write_run("run", [step_line(step) for step in range(3)])
    assert "step     2," in watch()[1]
    Path("run/events-000.jsonl").write_text("")
    write_run("run", [step_line(step) for step in range(10, 20)])
    watch()
    assert "step     19, after 100 ms from 10" in watch()[1]


@pytest.mark.parametrize(
    ("silence", "seconds", "words"),
    [(5, 0.1, "is running"), (600, 0.1, "probably dead or stuck"), (600, 100, "is running")],
)
def test_a_run_on_another_machine_is_judged_by_its_silence(silence, seconds, words):
    write_run("run", [step_line(0, timestamp=ago(silence), duration_s=seconds)])
    with closing(Watcher("run")) as watcher:
        update = watcher.refresh()
    assert (words in update.status[0], update.is_over) == (True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_killed_job_is_told_from_a_live_one(cli):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", JOB], **pipes) as job:
        job.stdout.readline()
        command = [sys.executable, "-c", WITHOUT_TORCH, "watch", "run"]
        with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as watch:
            os.close(theirs)
            screen = b""
            while b"run is running" not in screen:
                screen += os.read(ours, 4096)
            assert "is still running after 1 step" in cli("report", "run")[1]
            job.kill()  # and not yet waited for
            with suppress(OSError):
                while more := os.read(ours, 4096):
                    screen += more
    os.close(ours)
    assert (watch.returncode, b"run is dead: it was killed" in screen) == (0, True)
    found = json.loads(cli("report", "run", "--json")[1])
    assert (found["alive"], found["killed_ranks"], found["last_step"]) == (False, [0], 7)


def test_watch_ends_with_the_run(cli, failed_run):
    status, out, _ = cli("watch", failed_run)
    assert status == 0
    for words in "the loss jumped", "NaN born in aten.sqrt", "run has failed\n  step     7":
        assert words in out
    assert all(map(str.isprintable, out.splitlines()))
    assert cli("watch", "absent")[0] == cli("serve", "absent")[0] == 2


def get(port, path, host=None):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path, headers={"Host": host} if host is not None else {})
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.getheader("Opwatch-Version")


def test_only_the_page_and_its_data_are_served_and_only_by_a_local_name():
    with served(write_run("run", [step_line(0)])) as server:
        address, port = server.server_address
        assert address == "127.0.0.1"
        for host in f"localhost:{port}", "LOCALHOST:9000", "127.0.0.1", "[::1]:80":
            assert get(port, "/data", host)[0] == 200
        for host in "", "example.test", f"localhost.example.test:{port}", "127.0.0.1.example.test":
            assert [get(port, path, host)[0] for path in ("/", "/data")] == [403, 403]
        for path in "/events-000.jsonl", "/run/events-000.jsonl", "/../run", "/data/":
            assert get(port, path)[0] == 404
        version = get(port, "/")[2]
        assert get(port, f"/data?after={version}")[:2] == (204, "")
        write_run("run", [step_line(1)])
        assert "Its last step is 1" in get(port, f"/data?after={version}")[1]
        shutil.rmtree("run")
        assert get(port, "/data")[0] == 503


def test_the_command_serves_without_torch_and_leaves_nothing(cli, monkeypatch):
    write_run("run", [step_line(0)])
    Path("scratch").mkdir()
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", "run", "--port"]
    options = {"text": True, "env": os.environ | {"TMPDIR": str(Path("scratch").absolute())}}
    with subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, **options) as server:
        try:
            port = re.search(r"http://127.0.0.1:(\d+)/", server.stdout.readline())[1]
            assert "Its last step is 0" in get(int(port), "/")[1]
            monkeypatch.setattr("signal.signal", lambda *_: None)
            status, _, err = cli("serve", "run", "--port", port)
            assert (status, "choose another with --port" in err) == (2, True)
        finally:
            server.terminate()
    assert (server.returncode, [*Path("scratch").iterdir()]) == (0, [])


def charts_of(live):
    packed = re.findall(r'id="(?:data|cells)" class="fresh">([^<]*)<', live.current()[1])
    data, cells = (zlib.decompress(base64.b64decode(text)) for text in packed)
    views = json.loads(data)["views"]
    for view in views:
        if histograms := (view["layers"] or {}).get("histograms"):
            histograms["tensors"] = {
                y: sorted(json.loads(t)) for y, t in histograms["tensors"].items()
            }
    return views, cells


def assert_as_if_read_at_once(live):
    with closing(LivePage("run")) as fresh:
        assert charts_of(live) == charts_of(fresh)


def test_a_page_that_grew_equals_one_that_was_read_at_once(monkeypatch):
    for name, value in {"MOST_COLUMNS": 8, "MOST_HISTOGRAMS_EACH": 4, "NEAR": 3}.items():
        monkeypatch.setattr(layers, name, value)
    monkeypatch.setattr(series, "STRETCHES", 16)
    monkeypatch.setattr(lines, "NEAR", 2)
    monkeypatch.setattr(store, "SMALL_ROWS", 50)
    rng = random.Random(0)

    def grow(steps, tensors, **where):
        events = [step_line(s, rng.random(), duration_s=rng.random(), **where) for s in steps]
        events += [record(s, t, 9 * rng.random(), **where) for s in steps for t in range(tensors)]
        write_run("run", events)

    grow(range(5), 2)
    with closing(LivePage("run")) as live:
        for change in (
            lambda: grow(range(5, 40), 2),
            lambda: grow(range(40, 42), 2),
            lambda: grow(range(42, 90), 3),
            lambda: grow(range(20, 30), 3, rank=1),  # late
            lambda: write_run("run", [line("nonfinite", 50, level="error")]),
            lambda: grow(range(60, 70), 3, attempt=1),
            lambda: grow(range(70, 200), 3, attempt=1),
            lambda: grow(range(9), 1, attempt=2),
        ):
            live.current()
            change()
            assert_as_if_read_at_once(live)


def test_statistics_in_parquet_arrive():
    pages = []

    def look(step, model):
        if step in (1, 4):
            pages[:] = pages or [LivePage("run")]
            pages[0].current()

    options = {"format": "parquet", "flush_seconds": 0.001}
    train("run", {"tensor_stats": STATS | options}, before=look)
    with closing(pages[0]) as live:
        assert charts_of(live)[0][0]["layers"]["spans"] == [[step, step] for step in range(6)]
        assert_as_if_read_at_once(live)
