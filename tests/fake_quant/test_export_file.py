"""The export's file, and a disk that does not take it."""

import os
import resource
from pathlib import Path

import pytest
import torch

import opwatch
from helpers.quantizing import config_of, sgd, train
from helpers.support import read_events

CONFIG = config_of({"select": "param:weight"}, export=True) | {"run_dir": "run"}
FILE = Path("run/fake_quant/quantized.safetensors")


def test_a_full_disk_fails_no_finished_run_and_spoils_no_earlier_export():
    model, limit = torch.nn.Linear(8, 20_000), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with opwatch.Monitor(CONFIG, model, optimizer := sgd(model)) as monitor:
            train(model, optimizer, [torch.ones(1, 8)])
            earlier = monitor.plugin("fake_quant").export().read_bytes()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limit[1]))
            with pytest.raises(OSError, match="File too large"):
                monitor.plugin("fake_quant").export()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    (warning,) = read_events("run", "quant_export_failed")
    assert "File too large" in warning["message"]
    assert read_events("run", "end")[0]["error"] is None
    assert ([*FILE.parent.iterdir()], FILE.read_bytes()) == ([FILE], earlier)


def test_the_export_follows_the_umask():
    model, before = torch.nn.Linear(8, 2), os.umask(0o027)
    try:
        with opwatch.Monitor(CONFIG, model, optimizer := sgd(model)):
            train(model, optimizer, [torch.ones(1, 8)])
    finally:
        os.umask(before)
    assert FILE.stat().st_mode & 0o777 == 0o640
