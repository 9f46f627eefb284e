"""What a run records, in what order, and where it goes."""

import copy
import math
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import opwatch
from helpers.dump_support import Net, batches, config, rows, train
from helpers.probes import monitor_with
from helpers.support import read_events
from opwatch_plugins.tensor_stats import output

EVERYTHING = [
    "param:*",
    "param_grad:*",
    "grad:head",
    "module:*",
    "loss",
    "batch:x",
    "op:aten.addmm",
]


def records(run_dir="run"):
    return read_events(run_dir, "tensor_stats")


def test_records_come_in_execution_order_and_change_nothing(device):
    model = Net().to(device)
    before, data = copy.deepcopy(model), list(batches(3, device=device))
    train(config(tensor_stats={"select": EVERYTHING, "every_steps": 2}), data, model)
    first = [event for event in records() if event["step"] == 0]
    params = [name for name, _ in model.named_parameters()]
    assert [event["name"] for event in first] == [
        *("batch:x", "op:aten.addmm", "module:body", "module:act", "op:aten.addmm"),
        *("module:head", "module:.", "loss", "grad:head"),
        *(f"{kind}:{name}" for kind in ("param_grad", "param") for name in params),
    ]
    places = [(event["step"], event["position"]) for event in records()]
    assert places == [(step, at) for step in (0, 2) for at in range(len(first))]
    assert [event["call"] for event in first if event["kind"] == "op"] == [0, 1]
    y = before.body(data[0]["x"]).detach().double()
    expected = {"min": y.min(), "max": y.max(), "mean": y.mean(), "std": y.std(correction=0)}
    for key, value in (expected | {"l2": y.norm()}).items():
        assert first[2][key] == pytest.approx(value.item(), rel=1e-5)
    assert (first[2]["dtype"], first[2]["shape"], first[2]["numel"]) == ("float32", [8, 6], 48)
    assert first[3]["num_zero"] == (y <= 0).sum()
    assert all(
        map(torch.equal, model.parameters(), train(config("plain"), data, before).parameters())
    )


def test_parquet_holds_what_the_events_would(device):
    options = {"select": EVERYTHING, "histogram": True, "fingerprint": True}
    for format in ("events", "parquet"):
        settings = config(format, tensor_stats=options | {"format": format})
        train(settings, batches(3, device=device), Net().to(device))
    stored = rows("parquet/tensor_stats")
    assert stored == [{key: event[key] for key in stored[0]} for event in records("events")]
    assert not records("parquet")
    assert all(sum(row["histogram"]) == row["numel"] - row["num_zero"] for row in stored)
    assert len(pd.read_parquet("parquet/tensor_stats")) == len(stored)
    query = (
        "SELECT max(step) FROM 'parquet/tensor_stats/*.parquet' WHERE name = 'loss' AND call = 0"
    )
    assert pytest.importorskip("duckdb").sql(query).fetchall() == [(2,)]


def test_selectors_that_overlap_give_one_record():
    train(config(tensor_stats={"select": ["module:h*", "module:*d", "module:h*"]}), batches(2))
    assert [event["name"] for event in records()] == ["module:head"] * 2


def test_too_many_records_go_to_parquet(monkeypatch):
    monkeypatch.setattr(output, "EVENTS_PER_STEP", 5)
    train(config(tensor_stats={}, rare={"use": "tensor_stats", "every_steps": 2}), batches(2))
    assert len(rows("run/tensor_stats")) == 16
    assert [event["plugin"] for event in records()] == ["rare"] * 8
    assert [event["folder"] for event in read_events("run", "tensor_stats_files")] == [
        "tensor_stats"
    ]


def test_files_that_cannot_be_written_give_one_event():
    Path("run").mkdir()
    Path("run/tensor_stats").write_text("in the way")
    train(config(tensor_stats={"format": "parquet", "flush_seconds": 0.001}), batches(20))
    assert len(read_events("run", "tensor_stats_stopped")) == 1


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*quantized tensor")
def test_every_kind_of_tensor(device):
    x = torch.tensor([[3.0, 0], [0, -4]], device=device)
    values = {
        "coo": torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2, -4], device=device),
        "csr": x.to_sparse_csr(),
        "jagged": torch.nested.as_nested_tensor([x[0, :1], x[1]], layout=torch.jagged),
        "complex": torch.tensor([3 + 4j], device=device).conj(),
        "negated": torch.tensor([-3j, 4j], device=device).conj().imag,
        "quantized": torch.quantize_per_tensor(x.cpu(), 0.5, 0, torch.qint8),
        "float8": x.to(torch.float8_e5m2),
        "host": x.cpu().int(),
        "empty": x[:0],
        "nan": x * math.nan,
        "meta": x.to("meta"),
    }
    model = torch.nn.Identity()
    with opwatch.Monitor(config(tensor_stats={"select": ["module:."]}), model) as monitor:
        for _ in monitor.batches(range(2)):
            model(values)
    found = {event["name"].partition("#")[2]: event for event in records()}
    for name in list(values)[:-3]:
        assert [found[name][key] for key in ("min", "max", "l2")] == pytest.approx([-4, 3, 5]), name
    assert (found["empty"]["numel"], found["empty"]["mean"]) == (0, "nan")
    assert (found["nan"]["num_nan"], found["nan"]["max"]) == (4, "nan")
    assert [e["name"] for e in read_events("run", "tensor_stats_unreadable")] == ["module:.#meta"]


@pytest.mark.parametrize("wanted", [False, True])
def test_evaluation_and_the_step_that_raised(wanted):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = config(tensor_stats={"select": ["module:head"], "evaluation": wanted})
    with pytest.raises(KeyError), opwatch.Monitor(settings, model, optimizer) as monitor:
        with torch.no_grad():
            for batch in monitor.batches(batches(2), training=False):
                model(batch["x"])
        for batch in monitor.batches(batches(1)):
            model(batch["x"]).sum().backward()
            raise KeyError
    found = [(event["training"], event["position"]) for event in records()]
    assert found == [(False, 0), (False, 1)] * wanted + [(True, 0)]


def test_tensorboard():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"select": ["module:act"], "histogram": True, "tensorboard": True}
    train(config(tensor_stats=options), batches(3))
    board = reader.EventAccumulator("run/tensor_stats/_tensorboard/rank-000", {"histograms": 0})
    board.Reload()
    for tag, of in [("std", lambda e: e["std"]), ("zero_share", lambda e: e["num_zero"] / 48)]:
        shown = {point.step: point.value for point in board.Scalars(f"module:act/{tag}")}
        assert shown == pytest.approx({event["step"]: of(event) for event in records()})
    histogram = board.Histograms("module:act/log2_magnitude")[-1].histogram_value
    assert histogram.bucket == records()[-1]["histogram"]
    assert not read_events("run", "tensor_stats_stopped")


def test_tensorboard_missing_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(opwatch.ConfigError, match=r"opwatch\[tensorboard\]"):
        train(config(tensor_stats={"tensorboard": True}), batches(1))


@pytest.mark.gpu
def test_the_host_never_waits_for_either_plugin():
    dump = {"fields": {"y": "module:head", "dy": "grad:head"}, "params": ["*"]}
    settings = config(tensor_stats={"select": EVERYTHING}, dump=dump)
    data = list(batches(6, device="cuda"))

    def guarded():
        yield data[0]
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from data[1:]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    train(settings, guarded(), Net().cuda())
    assert {event["step"] for event in records()} == {row["step"] for row in rows()} == {*range(6)}


def test_a_borrowed_batch_is_not_described_and_its_weight_is_no_spike():
    class Lender:
        def __init__(self, config, context):
            pass

        @opwatch.hookimpl
        def wrap_batches(self, batches):
            for index, batch in enumerate(batches):
                batch.borrowed, batch.weight = index == 3, {3: 0, 28: 4}.get(index, 1)
                yield batch

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    settings = config(tensor_stats={"select": EVERYTHING})
    with monitor_with({"lender": Lender}, model, optimizer, settings) as monitor:
        for step, batch in enumerate(monitor.batches([*batches(1)] * 30)):
            (model(batch["x"]).square().mean() * {3: 0, 28: 4}.get(step, 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert {e["kind"] for e in records() if e["step"] == 3} == {"param", "param_grad"}
    assert "loss_spike" not in [e["kind"] for e in read_events("run", "early_warning")]
