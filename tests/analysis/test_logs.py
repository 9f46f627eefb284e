"""Logs as they really come."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import opwatch
from helpers.recorded_runs import DUMP, STATS, line, samples, step_line, train, write_run
from opwatch.analysis import event_files, progress
from opwatch.events.writer import EventLog

PARQUET = {"tensor_stats": STATS | {"format": "parquet"}, "dump": DUMP | {"params": ["head.*"]}}


@pytest.mark.parametrize("block_bytes", [1, 500, 1 << 20])
def test_damaged_lines_are_counted_and_the_rest_is_read(cli, ask, monkeypatch, block_bytes):
    monkeypatch.setattr(event_files, "BLOCK_BYTES", block_bytes)
    good = [json.dumps(step_line(step)).encode() for step in range(5)]
    lines = [good[0], good[1][:50], b"", b"\xff\xfe", good[1], b"[1]", b"\0" * 99, good[2]]
    lines += [b'{"event": "step"}', good[3], good[4][:-1]]
    Path("run").mkdir()
    Path("run/events-000.jsonl").write_bytes(b"\n".join(lines))
    assert ask("run", "SELECT step FROM steps ORDER BY 1") == [(0,), (1,), (2,), (3,)]
    assert json.loads(cli("report", "run", "--json")[1])["damaged_lines"] == [
        {"file": "events-000.jsonl", "count": 6, "first_lines": [2, 4, 6, 7, 9]}
    ]
    assert "6 damaged" in cli("report", "run")[1]
    assert "6 damaged" in cli("query", "run", "FROM steps")[2]
    with pytest.warns(UserWarning, match="6 damaged"):
        opwatch.load_run("run").close()


def test_a_file_saved_on_windows_reads_the_same(cli, ask):
    file = write_run("run", [step_line(0), step_line(1)]) / "events-000.jsonl"
    file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert ask("run", "SELECT count(*) FROM steps") == [(2,)]
    assert "note" not in cli("report", "run")[1]


def test_a_run_that_is_still_being_written(cli):
    seen = []

    def look(step, model):
        if step == 3:
            seen.extend([opwatch.load_run("run"), cli("report", "run")[1]])

    train("run", {"tensor_stats": STATS}, before=look)
    assert "is still running after 3 steps" in seen[1]
    assert seen[0].steps.max("step").fetchall() == [(2,)]
    assert "finished after 6 steps" in cli("report", "run")[1]


def test_a_missing_rank_is_named(cli):
    write_run("run", [line("start", rank=1, world_size=4), step_line(0, rank=1)])
    assert "no events of rank 0, 2-3 of 4" in cli("report", "run")[1]


@pytest.mark.parametrize("plugins", [PARQUET, PARQUET | {"tensor_stats": STATS}])
def test_each_steps_latest_attempt_counts(ask, plugins):
    train("run", plugins)
    train("run", plugins, samples(8), start_step=3)
    for view in "steps", "stats", "fields", "params":
        attempts = ask("run", f"SELECT DISTINCT step, attempt FROM {view} ORDER BY ALL")
        assert attempts == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1), (5, 0)], view
    assert ask("run", "SELECT count(*) FROM events WHERE event = 'step'") == [(8,)]


def test_a_resumed_run_keeps_every_finding_and_drops_stale_records(ask):
    def stats(step, attempt, training):
        return line("tensor_stats", step, attempt=attempt, plugin="s", name="n", training=training)

    first = [step_line(step, rank=rank) for step in range(4) for rank in (0, 1)]
    first += [stats(step, 0, training) for step in (2, 3) for training in (True, False)]
    finding = line("nonfinite", 2, level="error", plugin="nan_check", op="aten.log")
    write_run("run", [*first, finding, line("start", attempt=1), step_line(2, attempt=1)])
    assert ask("run", "SELECT rank, attempt FROM steps WHERE step = 2") == [(0, 1)]
    assert ask("run", "SELECT step, training FROM stats ORDER BY 1") == [(2, False), (3, True)]
    assert ask("run", "SELECT step, attempt, op FROM findings") == [(2, 0, "aten.log")]


@pytest.mark.parametrize(
    "name", ["my run", 'it\'s "x"', "run[0]", "r*n?", "step=7", "{a,b}", "é行"]
)
def test_any_path(cli, ask, name):
    train("run0", PARQUET, lr=0.1)  # what the brackets and stars would match
    train(name, PARQUET)
    counts = "SELECT (FROM stats SELECT count(DISTINCT step)), (FROM fields SELECT count(*))"
    assert ask(name, counts) == [(6, 24)]
    assert (cli("diff", name, name)[0], cli("diff", name, "run0")[0]) == (0, 1)


def test_a_damaged_parquet_file_is_reported(cli, ask):
    train("run", PARQUET)
    Path("run/dump/fields-001-000-000000.parquet").write_bytes(b"PAR1 cut off")
    assert ask("run", "SELECT count(*) FROM fields") == [(24,)]
    assert "1 damaged file, the first being dump/fields-001" in cli("report", "run")[1]


def test_a_field_that_changes_its_depth_or_has_our_name(ask):
    train("run", {"dump": {"fields": {"plugin": "batch:x", "filename": "module:."}}})
    (path,) = Path("run/dump").glob("*.parquet")
    table = pq.read_table(path)[:1].drop_columns("filename").append_column("filename", [[0.5]])
    pq.write_table(table, "run/dump/fields-000-000-000001.parquet")
    rows = ask("run", "SELECT plugin, len(plugin_), filename FROM fields")
    assert (len(rows), rows.count(("dump", 4, 0.5))) == (25, 1)


@pytest.mark.parametrize("command", [("report",), ("diff", "--ranks"), ("query", "FROM steps")])
def test_a_newer_schema_is_refused(cli, command):
    write_run("events", [step_line(0), {"schema_version": 2, "rank": 0, "what": "step"}])
    train("parts", PARQUET)
    (path,) = Path("parts/tensor_stats").iterdir()
    table = pq.read_table(path)
    pq.write_table(table.set_column(0, "schema_version", pa.repeat(2, len(table))), path)
    for run in "events", "parts":
        status, out, err = cli(command[0], run, *command[1:])
        assert (status, out) == (2, "")
        assert "schema_version 2" in err
        assert "upgrade opwatch" in err


def test_what_is_no_run(cli):
    Path("runs/empty").mkdir(parents=True)
    Path("runs/empty/events-000.jsonl").touch()
    for path, words in {
        "absent": "no such folder",
        "runs": f"the latest run in it is {Path('runs/empty')}",
        "runs/empty": "no events yet",
    }.items():
        status, _, err = cli("report", path)
        assert status == 2
        assert words in err


def test_a_text_dump_is_no_silent_gap(cli):
    train("run", {"dump": DUMP | {"format": "text"}})
    assert "dump/ is in the text format" in cli("diff", "run", "run")[2]


def test_nothing_is_written_to_the_run_or_left_behind(cli, monkeypatch):
    train("run", PARQUET)
    Path("scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("scratch").absolute()))
    before = {*Path().rglob("*")}
    for command in ("report", "run"), ("diff", "run", "run"), ("query", "run", "FROM absent"):
        cli(*command)
    assert {*Path().rglob("*")} == before


def test_long_work_shows_progress(cli, monkeypatch):
    write_run("run", [step_line(0)])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    status, out, err = cli("query", "run", "SELECT sum(hash(range)) > 0 AS x FROM range(2e7::INT)")
    assert (status, out.split()[2]) == (0, "True")
    assert "opwatch: running the query" in err


def test_no_torch_is_needed():
    shutil.copytree(train("a", PARQUET), "b")
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import opwatch
        from opwatch.cli import main
        print(opwatch.load_run("a").steps.count("*").fetchall())
        for call in "report a --html a.html", "diff a b", "query a SELECT(1)", "watch a":
            try:
                main(call.split())
            except SystemExit as stop:
                assert stop.code == 0, call
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("[(6,)]\n")


def test_text_that_is_not_unicode_does_not_damage_its_line(ask):
    log = EventLog(Path("run"), lambda: 0)
    log.logger("p").info("saved", file="caf\udce9", ratio=math.inf)
    log.close()
    assert ask("run", "SELECT file, isinf(ratio) FROM events") == [("caf\\udce9", True)]
