import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers.packages import install
from opwatch.cli.devices import render_device


def test_help_and_check_do_not_import_torch():
    Path("watch.yaml").write_text("device: {selected_gpus: 7}")
    program = """
import contextlib, sys
import opwatch
from opwatch.cli import main
for arguments in (["--help"], ["run", "--help"], ["--version"], ["check", "watch.yaml"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for command in ("demo", "run", "check", "plugins", "devices"):
        assert f"\n  {command} " in done.stdout
    assert done.stdout.endswith("watch.yaml is valid; plugins: none\n")


def test_check(cli, site):
    Path("watch.yaml").write_text("plugins:\n  probe: {interval: 5}\n  bare:\n")
    assert cli("check", "watch.yaml") == (0, "watch.yaml is valid; plugins: probe, bare\n", "")
    status, out, err = cli("check", "watch.yaml", "--set", "plugins.probe.mode=[/b]")
    assert (status, out) == (2, "")
    assert err.startswith("opwatch: --set plugins.probe.mode=[/b]: plugins.probe.mode: should be")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "arguments",
    ["", "chek", "check", "check no.yaml", "run", "run train.py", "run -c no.yaml train.py"],
)
def test_a_bad_call_exits_with_2(cli, arguments):
    status, out, err = cli(*arguments.split())
    assert status == 2
    assert out + err


def test_the_schema_has_the_options_of_installed_plugins(cli, site):
    status, out, _ = cli("check", "--schema")
    assert status == 0
    assert json.loads(out)["$defs"]["plugins.probe"]["properties"]["interval"]["default"] == 100


def test_plugins(cli, site):
    install(site, "broken_package", "raise OSError('[red]no\\x1b[0m')", broken="Plugin")
    status, out, _ = cli("plugins")
    assert status == 0
    assert "probe (probe_package 1.2)\n  Has one option of each kind.\n" in out
    assert re.search(r'mode: "every_op" +# off \| every_op \| replay\. When to look\.', out)
    assert "  rules: []\n    match: (required)\n    bits: 8\n" in out
    assert "queue_bytes: 268435456 " in out
    assert "bare (probe_package 1.2)\n  (no options)\n" in out
    assert re.search(r"broken \(broken_package 1\.2\)\n  broken: .*OSError: \[red\]no\\x1b", out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_devices_without_a_gpu(cli):
    status, out, _ = cli("devices")
    assert status == 0
    assert out.startswith("No GPU")
    assert cli("devices", "--json")[:2] == (0, "[]\n")


@pytest.mark.gpu
def test_devices(cli):
    status, out, _ = cli("devices", "--json")
    devices = json.loads(out)
    assert (status, len(devices)) == (0, torch.cuda.device_count())
    assert devices[0]["compute_capability"] == "{}.{}".format(*torch.cuda.get_device_capability(0))
    assert devices[0]["runtime_version"] == torch.version.cuda
    assert cli("devices")[1].startswith(f"GPU 0: {torch.cuda.get_device_name(0)}\n")


def test_a_device_as_text():
    device = {
        "index": 1,
        "name": "NVIDIA H100",
        "compute_capability": "9.0",
        "multiprocessors": 132,
        "threads_per_multiprocessor": 2048,
        "tensor_cores": True,
        "driver_version": "13.0",
        "runtime_version": "12.8",
        "free_memory": 3 << 29,
        "total_memory": 80 << 30,
    }
    assert render_device(device).splitlines() == [
        "GPU 1: NVIDIA H100",
        "  compute capability  9.0",
        "  multiprocessors     132, with 2048 threads each",
        "  tensor cores        yes",
        "  CUDA                driver 13.0, runtime 12.8",
        "  memory              1.5 GiB free of 80.0 GiB",
    ]
