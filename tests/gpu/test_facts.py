import json
import subprocess
import sys

import pytest
import torch

from opwatch import ConfigError, OpwatchError
from opwatch.gpu import facts


def card(name="NVIDIA H100", major=9, minor=0, threads=2048, blocks=32):
    return facts.DeviceFacts.from_driver(
        index=0,
        name=name,
        major=major,
        minor=minor,
        multiprocessors=132,
        threads_per_multiprocessor=threads,
        blocks_per_multiprocessor=blocks,
        total_memory=80 << 30,
        driver_version="13.0",
    )


def test_resident_blocks_count_whole_warps_and_the_block_limit():
    assert [card().resident_blocks(n) // 132 for n in (1024, 256, 200, 32)] == [2, 8, 9, 32]
    assert card(threads=1536, blocks=24).resident_blocks(1024) == 132


def test_tensor_cores():
    assert card().tensor_cores
    assert card("Tesla T4", 7, 5).tensor_cores
    assert not card("NVIDIA GeForce GTX 1660", 7, 5).tensor_cores
    assert not card("Tesla P100", 6, 0).tensor_cores


def test_a_gpu_that_does_not_exist():
    count = torch.cuda.device_count()
    facts.check_selected(range(count))
    for index in (count, -1):
        with pytest.raises(ConfigError, match=f"selected_gpus: there is no GPU {index}"):
            facts.check_selected([index])
        with pytest.raises(OpwatchError, match=f"there is no GPU {index}"):
            facts.device_facts(index)


def switches():
    backends = torch.backends
    owners = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [owner.fp32_precision for owner in owners]


@pytest.mark.parametrize("setting", [True, False])
@pytest.mark.parametrize("earlier", ["nothing", "old switch", "new switch"])
def test_tf32_is_switched_and_put_back(setting, earlier):
    untouched = switches()
    with facts.tf32(False if earlier != "nothing" else None):
        if earlier == "old switch":
            torch.set_float32_matmul_precision("medium")
        elif earlier == "new switch":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        before = switches()
        with pytest.raises(KeyError), facts.tf32(setting):
            assert facts.tf32_settings() == {"matmul": setting, "cudnn": setting}
            assert torch.backends.cuda.matmul.allow_tf32 is setting
            assert torch.backends.cudnn.allow_tf32 is setting
            raise KeyError
        assert switches() == before
        if earlier == "old switch":
            assert torch.get_float32_matmul_precision() == "medium"
    assert switches() == untouched


def test_the_run_description():
    run = json.loads(json.dumps(facts.describe_run()))
    assert run["versions"]["torch"] == torch.__version__
    assert len(run["devices"]) == torch.cuda.device_count()
    assert set(run["tf32"]) == {"matmul", "cudnn"}


@pytest.mark.gpu
def test_facts_agree_with_pytorch_and_cupy():
    import cupy

    ours, theirs = facts.device_facts(0), torch.cuda.get_device_properties(0)
    assert (ours.name, ours.capability) == (theirs.name, (theirs.major, theirs.minor))
    assert ours.multiprocessors == theirs.multi_processor_count
    assert ours.threads_per_multiprocessor == theirs.max_threads_per_multi_processor
    assert ours.total_memory == theirs.total_memory
    major, minor = map(int, ours.driver_version.split("."))
    assert 1000 * major + 10 * minor == cupy.cuda.runtime.driverGetVersion()
    threads = ours.multiprocessors * ours.threads_per_multiprocessor
    assert facts.resident_blocks(0, 256) == threads // 256
    assert 0 < facts.describe_devices()[0]["free_memory"] <= ours.total_memory


@pytest.mark.gpu
def test_describing_the_run_leaves_cuda_untouched():
    program = """
import os, torch
from opwatch.gpu import facts
print(facts.describe_run()["devices"][0]["name"])
os.environ["CUDA_VISIBLE_DEVICES"] = ""
assert not torch.cuda.is_available()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == torch.cuda.get_device_name(0)


@pytest.mark.gpu
def test_tf32_changes_a_matrix_product():
    if torch.cuda.get_device_capability(0) < (8, 0):
        pytest.skip("TF32 needs compute capability 8.0")
    a = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).cuda()
    errors = {}
    for setting in (True, False):
        with facts.tf32(setting):
            errors[setting] = (a @ a - a.double() @ a.double()).abs().max().item()
    assert errors[True] > 10 * errors[False]
