import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opwatch
from helpers import nan_cases, rule_nan_cases
from helpers.checking import Regressor, case_on, checked, finding_of, logged, poisoned_batches

SAVED = Path(__file__).parent / "bundle-v1"


def stopped(batches, model=None, **options):
    model = model or Regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        model(batch["x"], batch["y"]).backward()
        optimizer.step()

    monitor = checked(**{"mode": "replay", **options})
    return finding_of(monitor, step, batches) or logged(monitor)


def is_bad(result):
    tensors = [result] if torch.is_tensor(result) else result
    return any(torch.is_tensor(t) and not t.float().isfinite().all() for t in tensors)


@pytest.mark.parametrize(
    "build",
    [
        nan_cases.sqrt_of_zero_distance,
        nan_cases.fully_padded_sequence,
        nan_cases.every_label_ignored,
        nan_cases.fp16_attention_overflow,
        nan_cases.clipping_an_infinite_gradient,
        rule_nan_cases.in_place_fault,
        rule_nan_cases.fault_written_through_out,
        rule_nan_cases.cast_overflows,
        rule_nan_cases.planted_nan,
    ],
    ids=lambda build: build.__name__,
)
def test_the_guilty_op_goes_wrong_again(build, device):
    with case_on(device, build) as case:
        finding = finding_of(checked(case.model, mode="replay"), case.step)
    bundle = opwatch.load_bundle(finding.bundle)
    assert bundle.finding.to_dict() == finding.to_dict()
    assert is_bad(bundle.rerun()) and is_bad(bundle.rerun())
    if finding.op != "aten._softmax":
        assert not is_bad(bundle.args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("divide", [torch.div, torch.Tensor.div_])
def test_an_input_that_is_overwritten_later_is_saved_as_it_was(divide, dtype, device):
    class Overwrites(Regressor):
        def forward(self, x, y):
            counts = torch.zeros(2, 3, dtype=dtype, device=device)
            mean = divide(torch.zeros(3, device=device), counts[1])
            counts.add_(5)
            return super().forward(x, y) * mean.sum()

    finding = stopped(poisoned_batches(device), Overwrites().to(device))
    assert opwatch.load_bundle(finding.bundle).args[1].tolist() == [0, 0, 0]


def test_a_bundle_holds_the_batch_and_the_random_state():
    batches = poisoned_batches("cpu", 0)
    extras = {
        "text": ["=1+1", "\udc80", "é"],
        "array": np.arange(3.0),
        "waves": torch.ones(3, dtype=torch.cdouble).conj(),
        "bags": torch.eye(3).to_sparse(),
        "weight": float("inf"),
        "none": torch.ones(3, 0, dtype=torch.bfloat16),
        "flag": torch.tensor(True),
        "turned": torch.arange(6).view(2, 3).T,
    }
    batches[0] |= extras | {"callback": print}
    model = Regressor()

    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    drawn = []
    model.register_forward_pre_hook(lambda *_: drawn.append(draw()))
    bundle = opwatch.load_bundle(stopped(batches, model).bundle)
    assert bundle.batch.pop("text") == extras["text"]
    expected = {key: batches[0][key] for key in bundle.batch} | {
        "array": torch.arange(3.0).double()
    }
    torch.testing.assert_close(bundle.batch, expected, rtol=0, atol=0)
    assert set(bundle.batch) == {"id", "x", "y", *extras} - {"text"}
    assert list(bundle.left_out) == ["batch:callback"]
    bundle.restore_random()
    assert draw() == drawn[0]
    assert sorted(path.name for path in Path(bundle.finding.bundle).iterdir()) == [
        "bundle.json",
        "tensors.safetensors",
    ]


def test_what_passes_the_cap_is_left_out_by_name():
    batches = poisoned_batches("cpu", 0)
    batches[0]["images"] = torch.zeros(3, 100_000)
    folder = Path(stopped(batches, bundle_mb=0.1).bundle)
    bundle = opwatch.load_bundle(folder)
    assert "size cap" in bundle.left_out["batch:images"] and is_bad(bundle.rerun())
    assert sum(path.stat().st_size for path in folder.iterdir()) < 0.1 * 2**20
    assert stopped(batches, bundle_mb=0).bundle is None


def test_a_run_saves_a_limited_number_and_overwrites_none(tmp_path):
    batches = poisoned_batches("cpu", *range(0, 20, 2), count=20)
    for _ in range(2):
        events = stopped(batches, action="skip", config={"run_dir": tmp_path})
    folders = [event["bundle"] for event in events if event["bundle"]]
    assert (len(events), len(set(folders))) == (20, 16)


def test_a_bundle_that_cannot_be_saved_costs_no_finding(tmp_path):
    (tmp_path / "nan_check").touch()
    finding = stopped(poisoned_batches("cpu", 1), config={"run_dir": tmp_path})
    assert finding.op == "aten.log" and "no bundle could be saved" in finding.note


def test_without_a_rerun_it_says_why_there_is_no_op():
    bundle = opwatch.load_bundle(stopped(poisoned_batches("cpu", 1), mode="every_op").bundle)
    assert bundle.batch["id"].tolist() == [10, 11, 12]
    with pytest.raises(opwatch.OpwatchError, match="mode: replay"):
        bundle.rerun()


def test_version_1_opens():
    bundle = opwatch.load_bundle(SAVED)
    assert (bundle.finding.op, bundle.batch["id"].tolist()) == ("aten.log", [20, 21, 22])
    assert bundle.rerun().isnan().nonzero().tolist() == bundle.finding.indices
    bundle.restore_random()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda index: index.update(version=2), "version 2"),
        (lambda index: index.pop("finding"), "cannot read"),
        (lambda index: index["op"]["mapping"].update(name="mine.op"), "import the package"),
        (lambda index: index["op"]["mapping"].update(name="aten.from_file"), "not rerun"),
    ],
)
def test_a_changed_bundle_gets_a_clear_error(change, text, tmp_path):
    folder = shutil.copytree(SAVED, tmp_path / "copy")
    index = json.loads((folder / "bundle.json").read_text())
    change(index)
    (folder / "bundle.json").write_text(json.dumps(index))
    with pytest.raises(opwatch.OpwatchError, match=text):
        opwatch.load_bundle(folder).rerun()


def test_a_wrong_path_or_a_cut_file_gets_a_clear_error(tmp_path):
    folder = shutil.copytree(SAVED, tmp_path / "copy")
    for path in (tmp_path, folder / "bundle.json"):
        with pytest.raises(opwatch.OpwatchError, match="is not a bundle"):
            opwatch.load_bundle(path)
    os.truncate(folder / "tensors.safetensors", 100)
    with pytest.raises(opwatch.OpwatchError, match="cannot read"):
        opwatch.load_bundle(folder)


@pytest.mark.gpu
def test_ops_of_the_gpu_alone_run_again_without_one():
    class Attention(nn.Linear):
        def forward(self, x, y):
            q = super().forward(x).bfloat16().view(1, 1, 3, 64) * 1e30
            return F.scaled_dot_product_attention(q, q, q).float().mean()

    class Norm(nn.BatchNorm2d):
        def forward(self, x, y):
            return super().forward(x.view(3, 1, 2, 2) * 1e25).mean()

    findings = [stopped(poisoned_batches("cuda"), m.cuda()) for m in (Attention(4, 64), Norm(1))]
    assert "attention" in findings[0].op and findings[1].op == "aten.cudnn_batch_norm"
    script = (
        "import sys, opwatch\nfor at in sys.argv[1:]: print(len(opwatch.load_bundle(at).rerun()))"
    )
    command = [sys.executable, "-c", script, *(finding.bundle for finding in findings)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output(command, env=environment, text=True).split() == ["1", "3"]
