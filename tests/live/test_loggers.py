"""`loggers`, with the real clients. They run offline, with their telemetry off."""

import json
import random
import struct
import sys
from pathlib import Path

import pytest
import torch

import opwatch
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from helpers.trainer_runs import board
from opwatch_plugins.loggers import plugin, sinks

STATS = {"select": ["param:weight"]}
PLUGINS = ("logged", "filed")
L2 = "opwatch/{}/param/weight/l2"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


class Teller:
    def __init__(self, config, context):
        self._context = context

    @opwatch.hookimpl
    def on_step_end(self, step):
        context = self._context
        context.log.info("odd_stats", name="a (b)/../c:d", value=1.0)
        if step.index == 2:
            context.report_problem("loop", "On all.", "Mend it.")
        if step.index == 3 and context.rank == context.world_size - 1:
            context.report_problem("bad_sample", "Odd.", "Drop it.", samples=["s7"])


def train(after_step=lambda step: None, before_leaving=lambda: None, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    plugins = {
        "loggers": {"stats_every_steps": 4} | options,
        "logged": {"use": "tensor_stats", **STATS},
        "filed": {"use": "tensor_stats", "format": "parquet", **STATS},
        "teller": {"use": Teller},
    }
    with opwatch.Monitor({"run_dir": "run", "plugins": plugins}, model, optimizer) as monitor:
        for step, batch in enumerate(monitor.batches(torch.ones(6, 3, 2))):
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
            after_step(step)
        before_leaving()


def check(shown):
    """`shown` maps each tag to its values by step."""
    losses = {e["step"]: e["loss"] for e in read_events("run", "step") if e["rank"] == 0}
    assert shown["opwatch/loss"] == pytest.approx(losses)
    assert shown["opwatch/lr"] == dict.fromkeys(range(6), 0.5)
    assert shown["opwatch/problem"] == {2: 1, 3: 2}
    norms = {e["step"]: e["l2"] for e in read_events("run", "tensor_stats")}
    for key in PLUGINS:
        assert shown[L2.format(key)] == pytest.approx({n: norms[n] for n in (0, 4, 5)})
    assert read_events("run", "logger_failed") == []


def test_tensorboard_is_the_last_resort():
    train()
    check(shown := board("run/loggers"))
    assert "samples  s7" in shown["opwatch/problem/message"][3]
    train(every_steps=2, to="tensorboard", tensorboard_dir="mine")
    assert list(board("mine")["opwatch/loss"]) == [0, 2, 4]


def test_mlflow_also_gets_what_is_left_when_the_script_ends_its_run():
    import mlflow

    mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())
    run_id, state = mlflow.start_run().info.run_id, random.getstate()
    train(before_leaving=mlflow.end_run)
    assert random.getstate() == state
    client = mlflow.MlflowClient()
    tags = client.get_run(run_id).data.metrics
    check({t: {m.step: m.value for m in client.get_metric_history(run_id, t)} for t in tags})
    assert "opwatch/teller/a _b_/_/c/d/value" in tags
    assert any("Drop it." in path.read_text() for path in Path("mlruns").rglob("step-3-*.txt"))
    assert not Path("run/loggers").exists()

    client.delete_run(mlflow.start_run().info.run_id)
    try:
        train()
    finally:
        client.restore_run(mlflow.active_run().info.run_id)
        mlflow.end_run()
    [warning] = read_events("run", "logger_failed")
    assert warning["message"].startswith("MLflow has refused some values")


def wandb_rows(run_dir):
    """The history in an offline run's file, which is a log in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = next(Path(run_dir).parent.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, whole = Record.FromString(whole).history.item, b""
            if items:
                yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


def test_wandb_keeps_the_scripts_own_steps():
    import wandb

    quiet = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
    settings = wandb.Settings(console="off", silent=True, disable_git=True, **quiet)
    try:
        with wandb.init(dir=".", settings=settings) as run:
            folder = run.dir
            train(lambda step: run.log({"mine": step}, step=step, commit=True))
        rows = list(wandb_rows(folder))
        assert {row["_step"]: row["mine"] for row in rows if "mine" in row} == {
            step: step for step in range(6)
        }
        shown = {}
        for row in rows:
            for tag in "opwatch/loss", "opwatch/lr", "opwatch/problem", *map(L2.format, PLUGINS):
                if tag in row:
                    axis = row.get(f"opwatch/{tag.split('/')[1]}/step", row.get("opwatch/step"))
                    shown.setdefault(tag, {})[axis] = row[tag]
        check(shown)

        folder = wandb.init(dir=".", settings=settings).dir
        train(before_leaving=wandb.finish, wandb_commit=True)
        steps = [row["opwatch/step"] for row in wandb_rows(folder) if "opwatch/loss" in row]
        assert steps == list(range(6))
        assert read_events("run", "logger_failed") == []

        with wandb.init(dir=".", settings=settings):
            train()
        [warning] = read_events("run", "logger_failed")
        assert "set wandb_commit: true" in warning["message"]
    finally:
        wandb.teardown()


def test_no_logger_is_no_silent_gap(monkeypatch):
    train(to="wandb")
    [warning] = read_events("run", "logger_failed")
    assert warning["message"] == "nothing was logged: the script had no run of W&B open"
    monkeypatch.setattr(plugin, "_is_installed", lambda package: False)
    with pytest.raises(opwatch.ConfigError, match=r"pip install 'opwatch\[mlflow\]'"):
        train(to="mlflow")


def test_a_logger_that_cannot_write_is_one_warning():
    Path("file").touch()
    train(tensorboard_dir="file/board")
    assert len(read_events("run", "logger_failed")) == 1
    assert len(read_events("run", "step")) == 6


def test_a_long_name_fits_mlflow():
    assert len(sinks._key("opwatch/" + "layer." * 99)) <= 250


def on_ranks(rank, world):
    train(before_leaving=torch.distributed.barrier)
    return {"wandb", "mlflow"} & sys.modules.keys()


def test_rank_0_logs_the_problems_of_all_ranks_once():
    assert run_ranks(2, on_ranks) == [set(), set()]
    check(board("run/loggers"))
