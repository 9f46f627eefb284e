"""Every release must open what record.py once stored in v1/, and go on from it."""

import json
import math
import re
import runpy
import shutil
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

import opwatch
from helpers.commands import cli  # noqa: F401
from helpers.support import read_events

SAMPLE = Path(__file__).with_name("v1")
RUN = SAMPLE / "run"
RECORDER = runpy.run_path(str(Path(__file__).with_name("record.py")))
TEXT_NOTICE = "text/ is in the text format, which is not read; use Parquet"
# Step, rank and attempt. In each step, balance gave rank 0 the first and last of four samples.
PLACES = [(step, rank, step // 2) for step in range(4) for rank in range(2)]
IDS = [[4 * step + n for n in ((1, 2) if rank else (0, 3))] for step, rank, _ in PLACES]


@pytest.fixture(scope="module")
def run():
    with pytest.warns(UserWarning, match="text format"), opwatch.load_run(RUN) as run:
        assert run.notices == [TEXT_NOTICE]
        yield run


@pytest.fixture(scope="module")
def weights(run):
    """After each step."""
    dumped = rows(run, "params ORDER BY step")
    described = [(row["step"], row["name"], row["dtype"], row["start"]) for row in dumped]
    assert described == [(step, "head.weight", "float32", 0) for step in range(4)]
    return [torch.tensor(row["values"]).view(row["shape"]) for row in dumped]


def rows(run, source):
    relation = run.sql(f"FROM {source}")
    return [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()]


def places(found):
    return [(row["step"], row["rank"], row["attempt"]) for row in found]


def inputs(ids):
    return torch.tensor([[number / 4, -1 if number == 5 else 1] for number in ids])


def test_the_sample_holds_no_path_of_a_machine():
    for path in filter(Path.is_file, SAMPLE.rglob("*")):
        assert not re.search(rb"/(tmp|home|root|work|Users|var|opt)/", path.read_bytes()), path


def test_the_event_log(run, weights):
    assert len(rows(run, "events")) == len(read_events(RUN))
    steps = rows(run, "steps ORDER BY step, rank")
    assert places(steps) == PLACES
    assert [row["skipped"] for row in steps] == [step == 1 for step, _, _ in PLACES]
    for row, ids in zip(steps[2:], IDS[2:], strict=True):
        loss = (inputs(ids).sqrt() @ weights[row["step"] - 1].T).square().mean().item()
        assert row["loss"] == pytest.approx(loss, nan_ok=True)

    (finding,) = rows(run, "findings")
    assert places([finding]) == [(1, 1, 0)]
    assert (finding["op"], finding["kind"], finding["action"]) == ("aten.sqrt", "nan", "skip")
    assert (finding["samples"], finding["contents"]) == (["5"], ["sample\t5 é"])
    assert finding["source"].startswith("/project/record.py:")

    loads = rows(run, "balance ORDER BY step, rank")
    assert places(loads) == PLACES
    sizes = [(row["size_before"], row["size_after"], row["weight"]) for row in loads]
    assert sizes == [(1, 2, 1), (3, 2, 1)] * 4

    quantized = rows(run, "quant WHERE name = 'param:head.weight' ORDER BY step, rank")
    assert places(quantized) == PLACES
    for row in quantized[2:]:
        assert row["scale"] == weights[row["step"] - 1].abs().max().item()


def test_the_report(cli):  # noqa: F811
    report = json.loads(cli("report", RUN, "--json", "--html", "report.html")[1])
    assert (report["status"], report["attempts"], report["ranks"]) == ("finished", [0, 1], [0, 1])
    assert (report["steps"]["count"], report["skipped_steps"]) == (4, [1])
    assert report["first_failure"]["finding"]["op"] == "aten.sqrt"
    assert report["notices"] == [TEXT_NOTICE]
    assert "square root of a negative number" in Path("report.html").read_text(encoding="utf-8")


def test_the_parquet_dump(run, weights):
    samples = rows(run, "fields ORDER BY step, rank, row")
    assert places(samples[::2]) == places(samples[1::2]) == PLACES
    assert [row["id"] for row in samples] == [str(number) for ids in IDS for number in ids]
    for row in samples:
        number = int(row["id"])
        assert row["content"] == f"sample\t{number} é"
        assert row["x"] == inputs([number])[0].tolist()
        assert row["tokens"] == [*range(1 + number % 3)]
        if row["step"]:
            score = weights[row["step"] - 1] @ inputs([number])[0].sqrt()
            assert_close(torch.tensor(row["score"]), score, equal_nan=True)


def test_the_text_dump(run, weights):
    def text(values):
        return ",".join(f"{value:g}" for value in values)

    expected = defaultdict(list)
    for step, rank, attempt in PLACES:
        lines = expected[f"part-{rank:03d}-{attempt:05d}"]
        for row in rows(run, f"fields WHERE step = {step} AND rank = {rank} ORDER BY row"):
            fields = [f"{key}:{len(row[key])}:{text(row[key])}" for key in ("x", "score", "tokens")]
            lines.append("\t".join([row["id"], row["content"].replace("\t", "\\t"), *fields]))
        if rank == 0:
            lines.append(f"(0,{step},head.weight){text(weights[step].flatten().tolist())}")
    stored = {
        path.name: path.read_text(encoding="utf-8").replace("-nan", "nan").splitlines()
        for path in (RUN / "text").iterdir()
    }
    assert stored == expected


def test_statistics_in_parquet_and_in_events(run, weights):
    select = "(SELECT * EXCLUDE (plugin) FROM stats WHERE plugin = '{}') ORDER BY ALL"
    in_files, in_events = (rows(run, select.format(k)) for k in ("tensor_stats", "logged_stats"))
    assert repr(in_files) == repr(in_events)  # as text, so that NaN equals NaN
    of_inputs, of_gradients = in_files[::2], in_files[1::2]
    assert places(of_inputs) == places(of_gradients) == PLACES
    for row, ids in zip(of_inputs, IDS, strict=True):
        x = inputs(ids)
        assert (row["name"], row["dtype"], row["shape"]) == ("batch:x", "float32", [2, 2])
        expected = torch.stack([x.min(), x.max(), x.mean(), x.std(correction=0), x.norm()]).tolist()
        assert [row[key] for key in ("min", "max", "mean", "std", "l2")] == pytest.approx(expected)
        assert sum(row["histogram"]) == row["numel"] - row["num_zero"] == x.count_nonzero()
        assert re.fullmatch("[0-9a-f]{16}", row["fingerprint"])
    assert [row["num_nan"] for row in of_gradients] == [0, 0, 4, 4, 0, 0, 0, 0]
    assert math.isnan(of_gradients[2]["mean"])
    update = (weights[2] - weights[3]).norm().item()
    assert 0.1 * of_gradients[-1]["l2"] == pytest.approx(update, rel=1e-5)


def read_export(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["opwatch.fake_quant"]), load_file(path)


def test_the_export(weights):
    described, saved = read_export(RUN / "fake_quant/quantized.safetensors")
    name = "param:head.weight"
    assert (described["version"], described["tensors"].keys()) == (1, {"input:head", name})
    assert saved.keys() == {"input:head/scale", f"{name}/scale", f"{name}/levels", f"{name}/step"}
    assert_close(saved[f"{name}/scale"], weights[-1].abs().amax(1))
    step = saved[f"{name}/step"]
    assert step.shape == (2, 1)  # one for each row
    assert ((saved[f"{name}/levels"] * step - weights[-1]).abs() <= step / 2).all()


def restored(weights):
    model = RECORDER["Net"]()
    model.load_state_dict({"head.weight": weights[-1]})
    return model, torch.load(SAMPLE / "monitor.pt", weights_only=True)


def test_the_saved_state_gives_the_same_export(weights):
    model, state = restored(weights)
    with opwatch.Monitor(RECORDER["CONFIG"], model) as monitor:
        monitor.load_state_dict(state)
        again = monitor.state_dict()
        monitor.plugin("fake_quant").export("again.safetensors")
    assert again["step"] == 4
    assert again["plugins"]["tensor_stats"]["first"] == state["plugins"]["tensor_stats"]["first"]
    new, old = map(read_export, ["again.safetensors", RUN / "fake_quant/quantized.safetensors"])
    assert new[0] == old[0]
    assert_close(new[1], old[1], rtol=0, atol=0)


@pytest.mark.parametrize("plugin", [None, "fake_quant", "tensor_stats"])
def test_a_newer_state_is_refused(plugin, weights):
    model, state = restored(weights)
    (state["plugins"][plugin] if plugin else state)["version"] = 1000
    with pytest.raises(opwatch.OpwatchError, match=f"{plugin or 'monitor'}.* has version 1000"):
        opwatch.Monitor(RECORDER["CONFIG"], model).load_state_dict(state)


def test_a_run_goes_on_in_the_folder_and_drops_no_field(weights):
    shutil.copytree(RUN, "run")
    model, state = restored(weights)
    RECORDER["train"](model, [[16, 17], [5, 18]], state)

    old = {event["event"]: event for event in read_events(RUN)}
    new = {event["event"]: event for event in read_events("run") if event["attempt"] == 2}
    assert new.keys() >= old.keys() - {"balance"}  # which needs a second rank
    for name in new.keys() & old.keys():
        assert new[name].keys() >= old[name].keys(), name
        assert new[name]["run_id"] == old[name]["run_id"]
    for stem in "dump/fields", "dump/_params/params", "tensor_stats/stats":
        first, last = (pq.read_schema(f"run/{stem}-000-00{n}-000000.parquet") for n in (0, 2))
        assert set(last) >= set(first), stem
    with pytest.warns(UserWarning, match="text format"), opwatch.load_run("run") as run:
        for view in "steps", "stats", "quant", "fields", "params":
            assert {row["step"] for row in rows(run, view)} == set(range(6)), view
