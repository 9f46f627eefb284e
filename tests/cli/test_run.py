import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers.support import ROOT, read_events
from opwatch.cli.orders import narrow_visible

TRAIN = """\
import os, signal, sys
import torch
from torch.utils.data import DataLoader


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((2,), float(index))


class Head(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * (x - POLE).abs().log().sum()


POLE = 4 if "--fault" in sys.argv else 0.5

if __name__ == "__main__":
    print(sys.argv)
    model = torch.nn.Sequential(Head(2, 1))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "-w" in sys.argv else {}
    for step, batch in enumerate(DataLoader(Points(), batch_size=2, **workers)):
        if step == 3 and "--kill" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""
RUN = ("run", "-c", "watch.yaml")


@pytest.fixture(autouse=True)
def project(in_own_folder, site, own_imports, monkeypatch):
    Path("train.py").write_text(TRAIN)
    Path("watch.yaml").write_text("run_dir: run\nplugins:\n  nan_check:\n  probe:\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def steps(rank=0):
    return [event["step"] for event in read_events("run", "step") if event["rank"] == rank]


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_script_keeps_arguments_that_look_like_ours(cli, target):
    own = ["-c", "x", "--set", "a=b", "--", "--help", "-m"]
    status, out, _ = cli(*RUN, "--set", "plugins.probe.interval=3", *target, *own)
    assert status == 0
    assert out.endswith(f"train.py', {str(own)[1:]}\n")
    (start,) = read_events("run", "start")
    assert start["config"]["plugins"]["probe"]["interval"] == 3
    assert (Path(start["script"]).name, start["working_dir"]) == ("train.py", str(Path.cwd()))
    assert start["versions"]["torch"] == torch.__version__
    assert steps() == [0, 1, 2, 3]
    assert [event["size"] for event in read_events("run", "batch_seen")] == [2] * 4


def test_a_finding_stops_the_script_with_3(cli):
    status, _, err = cli(*RUN, "train.py", "--fault")
    (finding,) = read_events("run", "nonfinite")
    assert (status, finding["step"], finding["op"], finding["module"]) == (3, 2, "aten.log", "0")
    assert finding["source"].endswith("train.py:16")
    assert err.count(finding["message"]) == 1
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("raise SystemExit", 0),
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", "why"),
        ("raise EOFError", 1),
        ("raise KeyboardInterrupt", 130),
        ("def broken(:", 1),
    ],
)
def test_the_status_is_the_scripts_own(cli, code, status):
    Path("short.py").write_text(code)
    assert cli(*RUN, "short.py")[0] == status


def test_a_traceback_starts_in_the_script(cli):
    Path("short.py").write_text("{}['key']")
    _, _, err = cli(*RUN, "short.py")
    assert f'Traceback (most recent call last):\n  File "{Path("short.py").absolute()}"' in err
    assert "KeyError" in read_events("run", "end")[0]["error"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "cannot run absent.py"),
        (["-m", "absent"], "no such module"),
        (["--set", "plugins.probe.mod=off", "train.py"], "did you mean 'mode'?"),
        (["--set", "device.selected_gpus=99", "train.py"], "there is no GPU 99"),
    ],
)
def test_a_bad_call_starts_no_run(cli, arguments, words):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    status, out, err = cli(*RUN, *arguments)
    assert (status, out) == (2, "")
    assert words in err
    assert not Path("run").exists()
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible


def test_a_script_without_a_step_gets_a_warning(cli):
    Path("short.py").write_text("pass")
    assert "no training step" in cli(*RUN, "short.py")[2]
    assert "no training step" not in cli(*RUN, "train.py")[2]
    Path("short.py").write_text("import torch; torch.nn.Linear(1, 1)(torch.ones(1))")
    err = cli(*RUN, "short.py")[2]
    assert ("no training step" in err) == ("opwatch: 0 steps" in err)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_training_outlives_a_full_disk(cli):
    Path("run").mkdir()
    Path("run/events-000.jsonl").symlink_to("/dev/full")
    status, _, err = cli(*RUN, "train.py")
    assert (status, err.count("warning"), err.count("No space left")) == (0, 1, 1)


def test_sigkill_loses_no_finished_step_or_finding():
    warn = ("--set", "plugins.nan_check.action=warn")
    done = python("-m", "opwatch", *RUN, *warn, "train.py", "--fault", "--kill")
    assert done.returncode == -signal.SIGKILL
    assert steps() == [0, 1, 2]
    assert read_events("run", "nonfinite")[0]["step"] == 2


def test_spawned_loader_workers_find_the_scripts_classes():
    done = python("-m", "opwatch", *RUN, "train.py", "-w")
    assert done.returncode == 0, done.stderr
    assert steps() == [0, 1, 2, 3]
    assert len(read_events("run", "start")) == 1


def test_under_torchrun():
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    done = python(*torchrun, "-m", "opwatch", *RUN, "train.py")
    assert done.returncode == 0, done.stderr
    assert steps(0) == steps(1) == [0, 1, 2, 3]
    assert len({(event["run_id"], event["attempt"]) for event in read_events("run")}) == 1


@pytest.mark.parametrize(
    ("visible", "narrowed"),
    [(None, "2,0"), ("4, 5,7", "7,4"), ("GPU-a,GPU-b,GPU-c", "GPU-c,GPU-a")],
)
def test_selected_gpus_count_among_the_visible(visible, narrowed):
    assert narrow_visible(visible, (2, 0)) == narrowed


@pytest.mark.gpu
def test_the_script_sees_only_the_selected_gpu():
    last = torch.cuda.device_count() - 1
    Path("short.py").write_text(
        "import torch\nprint(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)"
    )
    done = python("-m", "opwatch", *RUN, "--set", f"device.selected_gpus={last}", "short.py")
    assert done.stdout == f"1 {torch.cuda.get_device_properties(last).uuid}\n", done.stderr
    assert len(read_events("run", "start")[0]["devices"]) == 1


def source_line(finding):
    path, _, line = finding["source"].rpartition(":")
    return Path(path).read_text().splitlines()[int(line) - 1]


def test_the_demo_and_its_cure(cli):
    status, out, err = cli("demo")
    (run_dir,) = Path("runs").iterdir()
    (finding,) = read_events(run_dir, "nonfinite")
    bug, sample = read_events(run_dir, "problem")
    assert status == 0
    assert (bug["kind"], bug["step"]) == ("gradients_not_zeroed", 1)
    assert source_line(bug).strip() == "optimizer.step()"
    assert (sample["kind"], sample["samples"]) == ("bad_sample", [1234])
    assert (finding["phase"], finding["dataset_indices"]) == ("backward", [1900])
    assert "squared.sqrt()" in source_line(finding)
    assert finding["message"] in out
    assert finding["message"] not in err

    script = run_dir / "train.py"
    cures = {
        "optimizer.step()\n": "optimizer.step()\n        optimizer.zero_grad()\n",
        "metres[1234] *= 100": "",
        "squared.sqrt()": "(squared + 1e-12).sqrt()",
    }
    for fault, cure in cures.items():
        script.write_text(script.read_text().replace(fault, cure))
    status, _, err = cli("run", script)
    assert status == 0
    assert "no trouble was found" in err


def test_the_gpt2_example(cli):
    example = ROOT / "examples/finetune_gpt2.py"
    assert "opwatch" not in example.read_text()
    command = ("run", "-c", str(ROOT / "configs/nan_check.yaml"), "--set", "run_dir=run")
    assert cli(*command, str(example), "--steps=3", "--no-fault")[0] == 0
    assert (steps(), read_events("run", "nonfinite")) == ([0, 1, 2], [])
    assert cli(*command, str(example))[0] == 3
    (finding,) = read_events("run", "nonfinite")
    assert (finding["step"], finding["op"], finding["module"]) == (2, "aten.div", "answer_loss")
    assert source_line(finding).endswith("# the fault")
