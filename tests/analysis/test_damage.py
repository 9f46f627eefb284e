"""Damage is named and passed over."""

import contextlib
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import opwatch
from helpers.recorded_runs import DUMP, STATS, line, samples, step_line, train, write_run
from helpers.support import read_events
from opwatch.analysis import folder
from opwatch.plugin import ParquetParts

PARQUET = {"tensor_stats": STATS | {"format": "parquet"}, "dump": DUMP | {"params": ["head.*"]}}
FILES = {
    "stats": "tensor_stats/*.parquet",
    "fields": "dump/*.parquet",
    "params": "dump/_*/*.parquet",
}
ABSURD = [None, -1, 2 * 10**9, 2**63 - 1, 10**40, 1e308, -1e308, "nan", "", "x\0", "infinity", True]
ABSURD += [[], [None], [[None]], [2**63 - 1] * 2, {}, {"plugins": 1}, {"plugins": {"a": 1}}, [{}]]


def last_byte_of(path, column):
    group = pq.read_metadata(path).row_group(0)
    chunks = map(group.column, range(group.num_columns))
    chunk = next(each for each in chunks if each.path_in_schema.partition(".")[0] == column)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start + chunk.total_compressed_size - 1


def flip(path, offset, bit=0x40):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    path.write_bytes(data)


@pytest.mark.parametrize("checked_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    ("view", "column"), [("stats", "l2"), ("fields", "x"), ("params", "values")]
)
def test_a_flipped_bit_is_never_read_as_a_value(cli, monkeypatch, view, column, checked_bytes):
    monkeypatch.setattr(folder, "CHECKED_BYTES", checked_bytes)
    train("run", PARQUET)
    (path,) = Path("run").glob(FILES[view])
    flip(path, last_byte_of(path, column))
    named = f"1 damaged file, the first being {path.relative_to('run')}"
    status, out, err = cli("query", "run", f"FROM {view.upper()}", "--json")
    assert (status, json.loads(out), named in err) == (0, [], True)
    status, out, _ = cli("diff", "run", "run")
    assert (status, named in out) == (0, True)
    with pytest.warns(UserWarning, match="1 damaged file"), opwatch.load_run("run") as run:
        assert getattr(run, view).fetchall() == []
    if view == "stats":
        status, out, _ = cli("report", "run", "--html", "page.html")
        assert (status, named in out) == (0, True)


def test_a_damaged_page_without_a_checksum(cli):
    train("run", PARQUET)
    (path,) = Path("run").glob(FILES["stats"])
    pq.write_table(pq.read_table(path), path)
    end = last_byte_of(path, "l2")
    path.write_bytes((data := path.read_bytes())[: end - 200] + bytes(200) + data[end:])
    assert "1 damaged file" in cli("report", "run", "--html", "page.html")[1]


def test_a_new_column_does_not_launder_a_damaged_file(monkeypatch):
    monkeypatch.setattr("opwatch.files.parquet_parts.SMALL_GROUPS", 1)
    parts, path = ParquetParts(".", "a"), Path("a-000000.parquet")
    parts.add(pa.table({"x": [[random.Random(n).random()] for n in range(50)]}))
    parts.flush()
    flip(path, last_byte_of(path, "x"))
    damaged = path.read_bytes()
    parts.add(pa.table({"y": [1]}))
    parts.flush()
    assert path.read_bytes() == damaged
    assert pq.read_table("a-000001.parquet")["y"].to_pylist() == [1]


@pytest.mark.parametrize(
    "wrong",
    [
        *({"rank": rank} for rank in (2 * 10**9, 5000, -1)),
        *({"attempt": attempt} for attempt in (2 * 10**9, 8, -1)),
        *({"step": step} for step in (2**63 - 1, 1e99, -1, "x")),
        *({"timestamp": time} for time in ("infinity", "99999-01-01", 5)),
        *({"duration_s": seconds} for seconds in (-1, 1e300, "nan", "slow")),
        {"loss": [1]},
        {"schema_version": 2 * 10**9},
        {"event": "start", "world_size": None},
        {"event": "start", "world_size": 2 * 10**9},
        {"event": "start", "config": []},
    ],
    ids=str,
)
def test_a_line_with_an_absurd_value(cli, wrong):
    events = [line("start", world_size=1), step_line(0), step_line(1) | wrong, step_line(2)]
    write_run("run", [])
    Path("run/events-000.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in events))
    found = json.loads(cli("report", "run", "--json")[1])
    assert found["damaged_lines"] == [{"file": "events-000.jsonl", "count": 1, "first_lines": [3]}]
    assert (found["steps"]["count"], found["world_size"], found["attempts"]) == (2, 1, [0])


def test_no_value_in_any_field_stops_a_command(cli, failed_run):
    events = read_events(failed_run)
    problem = {"level": "warning", "plugin": "p", "kind": "k", "message": "m", "advice": "a"}
    kinds = {event["event"]: event for event in [*events, line("problem", samples=[1], **problem)]}
    events += [
        event | {key: value}
        for event in kinds.values()
        for key in sorted(event.keys() - {"attempt"})
        for value in ABSURD
    ]
    random.Random(0).shuffle(events)
    write_run("run", [])
    Path("run/events-000.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in events))
    for command in (
        ["report", "run", "--html", "page.html"],
        ["report", "run", "--json"],
        ["diff", "run", failed_run],
        ["diff", "run", "--ranks"],
        ["watch", "run"],
        ["query", "run", "FROM events", "--csv"],
    ):
        status, _, err = cli(*command)
        assert status in (0, 1), err


@pytest.mark.parametrize(
    "name", [os.fsdecode(b"caf\xe9"), "a\\b[1]", "a\nb", "~nobody-here", "a%41#"]
)
def test_what_was_written_under_an_odd_path_can_be_read(cli, ask, name):
    data = samples()
    data[17]["x"] = data[17]["x"] - 100
    Path(name).mkdir()
    with contextlib.chdir(name):
        train("run", PARQUET | {"nan_check": {"action": "skip"}}, data)
    run = f"{name}/run"
    counts = "SELECT (FROM stats SELECT count(DISTINCT step)), (FROM fields SELECT count(*))"
    assert ask(run, counts) == [(6, 24)]
    assert cli("diff", run, run)[0] == cli("report", run, "--html", f"./{run}/page.html")[0] == 0
    (bundle,) = Path(run).glob("nan_check/*/")
    assert torch.equal(opwatch.load_bundle(bundle).batch["x"][1], data[17]["x"])


def test_a_bundle_follows_the_umask():
    data = samples(4)
    data[0]["x"] = data[0]["x"] - 100
    before = os.umask(0o027)
    try:
        train("run", {"nan_check": {}}, data)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("run/nan_check").glob("*/*")} == {0o640}
