"""`opwatch run`, `Monitor()` and `start()` without a config."""

import html
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import opwatch
from helpers.probes import Net, learn, small_run
from helpers.support import read_events
from opwatch.config import load_config
from opwatch.errors import Unsupported
from opwatch.hosting.decisions import Decisions

TRAIN = """\
import sys
import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
data = torch.rand(64, 4) + 1
if "--fault" in sys.argv:
    data[42] = -1
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
for batch in DataLoader(data, batch_size=8):
    optimizer.zero_grad()
    model(batch.log()).square().mean().backward()
    optimizer.step()
"""


def only_run():
    (run_dir,) = Path("runs").iterdir()
    return run_dir


def warnings_of(run_dir):
    return [event for event in read_events(run_dir) if event["level"] != "info"]


@pytest.fixture
def script(own_imports):
    Path("train.py").write_text(TRAIN)
    return "train.py"


def test_a_healthy_script_gets_a_short_verdict(cli, script):
    status, _, err = cli("run", script)
    verdict, report = err.splitlines()[-2:]
    assert (status, warnings_of(only_run())) == (0, [])
    assert verdict.startswith("opwatch: 8 steps, loss ")
    assert verdict.endswith("; no trouble was found")
    assert report == f"  report   opwatch report {only_run()}"


def test_a_nan_stops_the_script_and_is_in_the_verdict(cli, script):
    status, _, err = cli("run", script, "--fault")
    assert status == 3
    assert "  failure  NaN born in aten.log (forward), at step 5, train.py:13\n" in err
    assert read_events(only_run(), "nonfinite")[0]["dataset_indices"] == [42]


def test_set_adds_to_the_default(cli, script):
    status, _, err = cli("run", "--set", "plugins.nan_check.action=skip", script, "--fault")
    config = read_events(only_run(), "start")[0]["config"]
    assert (status, config["decide"], config["plugins"]["nan_check"]["mode"]) == (
        0,
        "late",
        "replay",
    )
    assert list(config["plugins"]) == list(load_config(None).plugins)
    assert "  skipped  step 5\n" in err


def test_a_failing_check_is_one_warning_and_the_verdict_says_so(cli, script, monkeypatch):
    from opwatch_plugins.nan_check.damage import DamageCheck

    monkeypatch.setattr(DamageCheck, "flag", lambda *_: {}["oops"])
    status, _, err = cli("run", script)
    assert status == 0
    assert [event["event"] for event in warnings_of(only_run())] == ["plugin_disabled"]
    assert "  off      nan_check, from step 0\n" in err
    assert "no trouble" not in err


@pytest.mark.parametrize("given", [False, True])
def test_an_unsupported_model_is_one_warning(given):
    model = nn.DataParallel(Net(), device_ids=[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor(model=model if given else None) as monitor:
        for x in monitor.batches(torch.ones(3, 2, 4)):
            learn(model, optimizer, x)
    (warning,) = warnings_of(monitor.run_dir)
    assert warning["event"] == "unsupported"
    assert "nn.DataParallel" in warning["message"]
    assert len(read_events(monitor.run_dir, "step")) == 3


def test_what_several_checks_lack_is_one_warning(monkeypatch):
    def lacking(self):
        raise Unsupported("opwatch needs CuPy")

    monkeypatch.setattr(Decisions, "gradient_norms", lacking)
    model, optimizer = small_run()
    with opwatch.Monitor() as monitor:
        for x in torch.ones(3, 2, 4):
            learn(model, optimizer, x)
    (warning,) = warnings_of(monitor.run_dir)
    assert warning["message"].startswith("opwatch needs CuPy. Training goes on")


@pytest.mark.gpu
def test_without_cupy_training_goes_on():
    on_gpu = TRAIN.replace("+ 1", "+ 1; data = data.cuda()").replace("(4, 1)", "(4, 1).cuda()")
    Path("train.py").write_text(f"import sys; sys.modules['cupy'] = None\n{on_gpu}")
    done = subprocess.run([sys.executable, "-m", "opwatch", "run", "train.py"], capture_output=True)
    assert done.returncode == 0, done.stderr
    (warning,) = warnings_of(only_run())
    assert "pip install 'opwatch[cuda" in warning["message"]
    assert len(read_events(only_run(), "step")) == 8


@pytest.fixture
def cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setattr(sys, "argv", ["kernel"])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    yield shell.run_cell
    opwatch.notebook._end()
    shell.cleanup()
    shell.clear_instance()


def test_running_the_cell_again_replaces_the_monitor(cell):
    first = cell("import opwatch\nopwatch.start()").result
    second = cell("opwatch.start()").result
    cell(TRAIN).raise_error()
    run = cell("opwatch.stop()").result
    assert [event["steps"] for event in read_events(first.run_dir, "end")] == [0]
    assert (run.path.absolute(), len(run.steps)) == (second.run_dir, 8)
    assert "<h1" in html.unescape(run._repr_html_())
    assert "<script" not in run._repr_html_()
    assert "nothing to stop" in str(cell("opwatch.stop()").error_in_exec)


def test_a_cell_hears_of_its_own_last_step_and_later_cells_train_on(cell):
    monitor = cell("import opwatch\nopwatch.start()").result
    cell(TRAIN.replace('"--fault" in sys.argv', "True").replace("42", "63"))
    (finding,) = read_events(monitor.run_dir, "nonfinite")
    assert (finding["step"], finding["op"], finding["dataset_indices"]) == (7, "aten.log", [63])
    assert cell("model.weight.isfinite().all().item()").result
    cell(TRAIN).raise_error()
    cell("opwatch.stop()").raise_error()
    assert len(read_events(monitor.run_dir, "step")) == 16
    assert warnings_of(monitor.run_dir) == [finding]


def test_a_mistake_in_the_config_leaves_the_started_run_going():
    monitor = opwatch.start()
    with pytest.raises(opwatch.ConfigError):
        opwatch.start({"plugin": {}})
    assert not read_events(monitor.run_dir, "end")
    opwatch.stop().close()
    assert read_events(monitor.run_dir, "end")
