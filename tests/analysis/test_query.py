import csv
import gc
import io
import json
import math
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import opwatch
from helpers.recorded_runs import HOSTILE, line, samples, step_line, train, write_run
from helpers.support import ROOT, read_events
from opwatch.analysis.run import VIEWS
from opwatch.analysis.sql import read_parquet

DOCS = (ROOT / "docs/query.md").read_text()
RECIPES = dict(re.findall(r"\*\*(.+)\*\*\n\n```sql\n((?s:.+?))```", DOCS))


@pytest.fixture(scope="module")
def run(failed_run):
    with opwatch.load_run(failed_run) as run:
        yield run


def slowest(rows, run_dir):
    return rows[0][2] == max(event["duration_s"] for event in read_events(run_dir, "step"))


def gradient_norm(rows, run_dir):
    first = [e for e in read_events(run_dir, "tensor_stats") if (e["step"], e["rank"]) == (0, 0)]
    norm = math.hypot(*(e["l2"] for e in first if e["kind"] == "param_grad"))
    return rows[0] == (0, pytest.approx(norm))


ANSWERS = [
    slowest,
    lambda rows, _: rows[0][0] == 6,
    lambda rows, _: (rows[0][0], rows[0][2]) == (6, "early_warning"),
    lambda rows, _: rows == [(8, 1, "module:root", 1, 0)],
    gradient_norm,
    lambda rows, _: rows[0][0].endswith(HOSTILE),
    lambda rows, _: (
        [row[0] for row in rows] == ["param:head.weight", f"param:body.{HOSTILE}.weight"]
    ),
    lambda rows, _: rows == [(0, 36, 36), (1, 36, 36)],
    lambda rows, _: len(rows) == 1 and {"aten.sqrt", f"={HOSTILE}"} <= {*map(str, rows[0])},
    lambda rows, _: {name for name, moved in rows if moved > 0} == {"head.weight", "head.bias"},
]


@pytest.mark.parametrize(("title", "holds"), [*zip(RECIPES, ANSWERS, strict=True)], ids=[*RECIPES])
def test_recipe(run, title, holds):
    rows = run.sql(RECIPES[title]).fetchall()
    assert holds(rows, run.path), rows


def test_recipes_on_a_run_that_skipped_a_step():
    data = samples()
    data[9]["x"] = torch.full((4,), torch.nan)
    plugins = {"nan_check": {"action": "skip"}, "tensor_stats": {}}
    with opwatch.load_run(train("run", plugins, data)) as run:
        jumps = run.sql(RECIPES["The largest jumps of the loss"]).fetchall()
        norms = run.sql(RECIPES["The gradient norm of each step, after any clipping"]).fetchall()
    assert [math.isfinite(jump) for _, jump in jumps] == [True] * 3
    assert [step for step, norm in norms if math.isnan(norm)] == [2]


def test_the_notebook_example(failed_run):
    shutil.copytree(failed_run, "runs/exp1")
    names = {}
    exec(re.search(r"```python\n(.+?)```", DOCS, re.S)[1], names)
    assert (len(names["losses"]), len(names["head"])) == (16, 16)


def test_a_view_without_data_is_empty_and_has_its_columns(run):
    with opwatch.load_run(write_run("bare", [line("start")])) as bare:
        for view in VIEWS:
            empty, full = getattr(bare, view), getattr(run, view)
            assert {"step", "rank"} <= {*empty.columns} <= {*full.columns}
            assert len(empty.fetchall()) == (view == "events")
            assert full.fetchall() or view in ("problems", "samples")
        for query in RECIPES.values():
            assert bare.sql(query).fetchall() == []


def test_every_event_is_in_events_with_its_fields(run):
    logged = read_events(run.path)
    assert len(run.events.fetchall()) == len(logged)
    names = run.sql("SELECT DISTINCT data->>'name' FROM events WHERE event = 'tensor_stats'")
    assert {name for (name,) in names.fetchall()} == {
        event["name"] for event in logged if event["event"] == "tensor_stats"
    }


def test_a_relation_outlives_its_run(failed_run):
    steps = opwatch.load_run(failed_run).steps
    gc.collect()
    assert len(steps.fetchall()) == 16


def test_nonfinite_values_are_numbers_again(run, ask):
    write_run("run", [step_line(0, "nan"), step_line(1, "-inf"), step_line(2, None)])
    rows = ask("run", "SELECT isnan(loss), loss < 0, loss FROM steps ORDER BY step")
    assert rows == [(True, False, "nan"), (False, True, "-inf"), (None, None, None)]
    assert math.isnan(run.sql('SELECT "values"[1] FROM findings').fetchall()[0][0])


@pytest.mark.parametrize(
    "clause",
    [
        "WHERE isnan(score)",
        "WHERE NOT isfinite(score)",
        "WHERE score = 'nan'",
        "WHERE score > 1e6",
        "ORDER BY score DESC LIMIT 1",
        "WHERE score = (SELECT max(score) FROM fields)",
    ],
)
def test_a_nan_in_a_dump_is_found(clause):
    score = torch.arange(8.0)
    score[5] = math.nan
    dump = {"mode": "all", "fields": {"score": "batch:score"}}
    with opwatch.Monitor({"sample_id": "id", "plugins": {"dump": dump}}) as monitor:
        list(monitor.batches([{"id": list(range(8)), "score": score}]))
    with opwatch.load_run(monitor.run_dir) as run:
        assert run.sql(f"SELECT id FROM fields {clause}").fetchall() == [("5",)]
    files = f"CREATE VIEW fields AS FROM '{monitor.run_dir}/dump/*.parquet'"
    with duckdb.connect() as own:
        assert own.execute(files).sql(f"SELECT id FROM fields {clause}").fetchall() == [("5",)]


def test_a_nan_is_found_in_a_file_that_has_statistics():
    pq.write_table(pa.table({"score": [1.0, math.nan]}), "old.parquet")
    query = f"SELECT count(*) FROM {read_parquet([Path('old.parquet')])} WHERE isnan(score)"
    assert duckdb.sql(query).fetchall() == [(1,)]


def test_other_plugins_fields_are_typed_columns(ask):
    odd = {"a'b\"/~.c": "x", "Seen": 0, "data": 5}
    events = [
        line("mine", 0, plugin="p", seen=1, ratio=0.5, ok=True, tags=["a"], mixed=1, odd=odd),
        line("mine", 1, plugin="p", seen=2**63, ratio="inf", ok=None, mixed="one", **odd),
        line("step", 1, plugin="p", loss="theirs"),
    ]
    write_run("run", events)
    query = "SELECT ratio * 2, ok, tags, mixed FROM events WHERE event = 'mine' ORDER BY step"
    assert ask("run", query) == [(1.0, True, ["a"], "1"), ("inf", None, None, "one")]
    assert ask("run", "SELECT seen + 1 FROM events WHERE seen NOT NULL ORDER BY 1") == [
        (2,),
        (2**63 + 1,),
    ]
    query = """SELECT "a'b""/~.c", data->>'data' FROM events WHERE mixed = 'one'"""
    assert ask("run", query) == [("x", "5")]
    assert ask("run", "FROM steps") == []


def test_text_stays_text_in_each_output(cli):
    texts = ["=1+1", "@a", "+b", "-c", " =d", "\t1", "-12", "a,b\r\n", HOSTILE, "[red]x", "行"]
    write_run("run", [line("said", i, plugin="p", text=t) for i, t in enumerate(texts)])
    query = ("query", "run", 'SELECT text AS "=t", -step AS n FROM events ORDER BY step')
    assert [row["=t"] for row in json.loads(cli(*query, "--json")[1])] == texts
    head, *rows = csv.reader(io.StringIO(cli(*query, "--csv")[1], newline=""))
    assert head == ["'=t", "n"]
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert rows[1][1] == "-1"
    table = cli(*query)[1].splitlines()
    assert len(table) == len(texts) + 3
    assert all(map(str.isprintable, table))
    assert table[-3].startswith("[red]x")


def test_results_of_any_shape(cli):
    write_run("run", [step_line(0)])
    query = "SELECT 1.5 AS a, 2 AS a, {'k': ['nan'::DOUBLE], 'd': 0.5} AS s, timestamp FROM steps"
    assert json.loads(cli("query", "run", query, "--json")[1]) == [
        {"a": 1.5, "a_1": 2, "s": {"k": ["nan"], "d": 0.5}, "timestamp": "2026-01-02 03:04:05"}
    ]
    assert "the first 1,000 rows" in cli("query", "run", "FROM range(3000)")[1]
    assert len(cli("query", "run", "FROM range(3000)", "--csv")[1].splitlines()) == 3001
    assert cli("query", "run", "SELECT step FROM quant", "--csv")[1] == "step\r\n"
    assert cli("query", "run", "COPY steps TO 'steps.parquet';")[0] == 0
    assert Path("steps.parquet").exists()


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("SELECT los FROM steps", "loss"),
        ("FROM step", "steps"),
        ("SELEC 1", "syntax error"),
        (" ", "the views are events, steps"),
        ("SELECT error(chr(27) || 'late') FROM steps", "\\x1blate"),
    ],
)
def test_a_mistake_in_sql(cli, query, words):
    write_run("run", [step_line(0)])
    status, out, err = cli("query", "run", query)
    assert (status, out) == (2, "")
    assert words in err


def test_the_manuals_packages_are_enough_to_read_a_run(failed_run):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    installed = re.search(r"pip install (duckdb.*)", DOCS)[1].split()
    missing = {re.match(r"[\w-]+", each)[0] for each in needed} - {*installed}
    blocked = [
        module
        for module, packages in packages_distributions().items()
        if missing & {*map(str.lower, packages)}
    ]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({blocked}))
import opwatch.analysis.diff.compare, opwatch.analysis.live.server, opwatch.analysis.live.terminal
import opwatch.analysis.run, opwatch.cli
opwatch.cli.main(["report", {str(failed_run)!r}, "--html", "page.html"])
"""
    assert "torch" in blocked
    subprocess.run([sys.executable, "-c", script], check=True)
