"""Which samples and steps are dumped, and that the values are the model's."""

import copy
import math
import threading

import pandas as pd
import pytest
import torch
import xxhash

import opwatch
from helpers.dump_support import Net, batches, config, rows, train
from helpers.probes import monitor_with
from helpers.support import read_events
from opwatch.files import parquet_parts
from opwatch_plugins.dump import parquet

HEAD = {"y": "module:head"}


def test_fields_gradients_and_parameters_are_exact(device):
    fields = {"pre": "module:body", "y": "module:head", "dy": "grad:head", "x": "input:body"}
    model = Net().to(device)
    (batch,), before = batches(1, device=device), copy.deepcopy(model)
    train(config(dump={"fields": fields, "params": ["head.*", "*.bias"]}), [batch], model)
    found, y = rows(), before(batch["x"])
    assert [row["y"] for row in found] == y.tolist()
    assert [row["dy"] for row in found] == (y / 8).tolist()
    assert [row["x"] for row in found] == batch["x"].tolist()
    # The ReLU that follows works in place.
    assert [row["pre"] for row in found] == before.body(batch["x"]).tolist()
    assert min(min(row["pre"]) for row in found) < 0
    keys = {"schema_version": 1, "attempt": 0, "step": 0, "rank": 0, "training": True, "batch": 0}
    keys |= {"row": 3, "call": 0, "id": "3", "content": "sample 3"}
    assert list(found[3]) == [*keys, *fields]
    assert {key: found[3][key] for key in keys} == keys
    params = rows("run/dump/_params")
    assert sorted(row["name"] for row in params) == ["body.bias", "head.bias", "head.weight"]
    for row in params:
        assert (row["step"], row["dtype"], row["start"]) == (0, "float32", 0)
        values = torch.tensor(row["values"]).view(row["shape"])
        assert torch.equal(values, model.get_parameter(row["name"]).cpu())


def test_pandas_and_duckdb_read_the_folder_as_it_is():
    train(config(dump={"fields": HEAD, "params": ["*"]}), batches(3))
    frame = pd.read_parquet("run/dump")
    assert frame.id.tolist() == [str(i) for i in range(24)]
    assert len(pd.read_parquet("run/dump/_params")) == 12
    query = "SELECT y[2] FROM 'run/dump/*.parquet' WHERE id = '9'"
    assert pytest.importorskip("duckdb").sql(query).fetchall() == [(frame.y[9][1],)]


def test_hash_picks_the_same_samples_in_every_epoch_and_batch_size():
    data = [*batches(10, size=8), *batches(16, size=5)]
    train(config(dump={"fields": HEAD, "mode": "hash", "interval": 7}), data)
    expected = [str(i) for i in range(80) if xxhash.xxh64_intdigest(b"%d" % i) % 7 == 0]
    assert expected
    assert [row["id"] for row in rows()] == expected * 2


def test_random_moves_on_and_leaves_the_runs_generators_alone():
    options = {"fields": HEAD, "mode": "random", "interval": 10}
    watched = train(config(dump=options), batches(150, size=16), accumulate=2)
    state = torch.get_rng_state()
    plain = train(config("plain"), batches(150, size=16), accumulate=2)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))
    found = rows()
    assert 190 < len(found) < 290
    assert {row["row"] for row in found} == set(range(16))
    picks = [{(r["step"], r["row"]) for r in found if r["batch"] == batch} for batch in (0, 1)]
    assert picks[0] != picks[1]


def test_simple_has_no_ids():
    train(config(dump={"fields": HEAD, "mode": "simple"}), batches(1))
    assert [(row["id"], row["content"]) for row in rows()] == [(None, None)] * 8


def test_steps_and_a_second_instance():
    steps = {"start_step": 3, "end_step": 9, "every_steps": 2}
    weights = {"use": "dump", "params": ["head.bias"], "every_steps": 5}
    train(config(dump={"fields": HEAD, **steps}, weights=weights), batches(11))
    assert {(row["step"], int(row["id"]) // 8) for row in rows()} == {(3, 3), (5, 5), (7, 7)}
    assert [row["step"] for row in rows("run/weights/_params")] == [0, 5, 10]


def test_a_resumed_run_adds_an_attempt():
    train(config(dump={"fields": HEAD}), batches(2, size=1))
    train(config(dump={"fields": HEAD}), batches(2, size=1, start=1), start_step=1)
    assert [(row["attempt"], row["step"]) for row in rows()] == [(0, 0), (0, 1), (1, 1), (1, 2)]


def test_calls_count_within_each_batch_and_gradients_follow_them():
    class Twice(Net):
        def forward(self, x):
            return super().forward(x) + 3 * super().forward(-x)

    fields = {"x": "input:body", "dy": "grad:head", "given": "batch:x"}
    train(config(dump={"fields": fields}), batches(2, size=1, start=1), Twice(), accumulate=2)
    found = rows()
    keys = [(row["batch"], row["id"], row["call"]) for row in found]
    assert keys == [(0, "1", 0), (0, "1", 1), (1, "2", 0), (1, "2", 1)]
    for first, second in (found[:2], found[2:]):
        assert first["x"] == first["given"] == [-v for v in second["x"]]
        assert second["dy"] == pytest.approx([3 * v for v in first["dy"]])
        assert second["given"] is None


def test_batches_fetched_ahead_keep_their_ids():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = config(dump={"fields": {"x": "input:body"}})
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        data = monitor.batches(batches(6))
        for _ in range(2):
            for batch in [next(data) for _ in range(3)]:
                model(batch["x"]).sum().backward()
            optimizer.step()
    expected = torch.cat([batch["x"] for batch in batches(6)]).tolist()
    assert [(row["id"], row["x"]) for row in rows()] == [(str(i), expected[i]) for i in range(48)]


@pytest.mark.parametrize("explicit", [False, None])
@pytest.mark.parametrize("wanted", [True, False])
def test_evaluation_is_marked(explicit, wanted):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"fields": {**HEAD, "dy": "grad:head", "x": "batch:x"}, "evaluation": wanted}
    with opwatch.Monitor(config(dump=options), model, optimizer) as monitor:
        for _ in range(2):
            for batch in monitor.batches(batches(1, size=1)):
                model(batch["x"]).sum().backward()
                optimizer.step()
            with torch.no_grad():
                for batch in monitor.batches(batches(2, size=1, start=50), training=explicit):
                    model(batch["x"])
    found = [(r["step"], r["id"], r["training"], r["batch"], r["dy"] is None) for r in rows()]
    expected = [(step, "0", True, 0, False) for step in (0, 1)]
    expected += [(s, str(50 + n), False, n, True) for s in (1, 2) for n in (0, 1) if wanted]
    assert sorted(found) == sorted(expected)
    assert all(row["x"] and row["y"] for row in rows())


def test_without_batches_there_are_rows_but_no_ids():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hashed = {"use": "dump", "fields": HEAD, "mode": "hash"}
    with opwatch.Monitor(config(dump={"fields": HEAD}, hashed=hashed), model, optimizer):
        for batch in batches(3, size=2):
            model(batch["x"]).sum().backward()
            optimizer.step()
    assert [(r["step"], r["id"]) for r in rows()] == [(s, None) for s in (0, 0, 1, 1, 2, 2)]
    assert [event["plugin"] for event in read_events("run", "dump_without_ids")] == ["hashed"]


def test_the_step_that_raised_is_kept_and_no_thread_is_left():
    model, threads = Net(), set(threading.enumerate())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = opwatch.Monitor(config(dump={"fields": HEAD}), model, optimizer)
    with pytest.raises(ZeroDivisionError), monitor:
        for batch in monitor.batches(batches(1)):
            model(batch["x"] * math.nan).sum().backward()
            raise ZeroDivisionError
    assert [math.isnan(row["y"][0]) for row in rows()] == [True] * 8
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fields": HEAD, "mode": "hash"}, "sample_id"),
        ({"fields": HEAD, "interval": 0}, "interval"),
        ({}, "nothing to dump"),
        ({"fields": HEAD, "start_step": 5, "end_step": 4}, "end_step"),
        ({"fields": {"Step": "module:head"}}, "rename the field 'Step'"),
        ({"fields": {"a\tb": "module:head"}, "format": "text"}, "printable"),
        ({"fields": {"a:b": "module:head"}, "format": "text"}, "colon"),
        ({"fields": {"y": "module:haed"}}, "haed"),
        ({"params": ["haed.*"]}, "haed"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(opwatch.ConfigError, match=words):
        train({"run_dir": "run", "plugins": {"dump": options}}, batches(2))


def test_a_rerun_step_is_recorded_once_and_a_skipped_one_too():
    class Fickle:
        def __init__(self, config, context):
            pass

        @opwatch.hookimpl
        def before_update(self, step):
            if step.index == 1 and not step.replaying:
                step.replay()
            elif step.index == 2:
                step.skip()

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"fields": HEAD, "params": ["head.bias"]}
    settings = config(dump=options, tensor_stats={"select": ["module:head"]})
    calls = 0
    with monitor_with({"fickle": Fickle}, model, optimizer, settings) as monitor:
        for batch in monitor.batches(batches(4, size=1)):
            model(batch["x"]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            calls += 1
    assert calls == 5
    assert [(r["step"], r["id"], r["batch"]) for r in rows()] == [(n, str(n), 0) for n in range(4)]
    assert [row["step"] for row in rows("run/dump/_params")] == [0, 1, 2, 3]
    assert [event["step"] for event in read_events("run", "tensor_stats")] == [0, 1, 2, 3]


def test_a_borrowed_batch_is_left_to_its_owner():
    class Lender:
        def __init__(self, config, context):
            pass

        @opwatch.hookimpl
        def wrap_batches(self, batches):
            for index, batch in enumerate(batches):
                batch.borrowed = index == 1
                yield batch

    settings = config(dump={"fields": {"x": "batch:x"}})
    with monitor_with({"lender": Lender}, config=settings) as monitor:
        list(monitor.batches(batches(3, size=1)))
    assert [row["id"] for row in rows()] == ["0", "2"]


def test_evaluation_without_batches_keeps_every_call():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor(config(dump={"fields": HEAD}), model, optimizer), torch.inference_mode():
        outputs = [model.eval()(torch.randn(size, 4)) for size in (2, 3)]
    assert [row["y"] for row in rows()] == torch.cat(outputs).tolist()
    assert [row["batch"] for row in rows()] == [0, 0, 1, 1, 1]


def test_a_tied_parameter_is_found_by_any_path_and_has_its_first():
    model = Net()
    model.twin = torch.nn.Linear(6, 2, bias=False)
    model.twin.weight = model.head.weight
    stats = {"select": ["param_grad:twin.*", "param:twin.*"]}
    train(config(dump={"params": ["twin.*"]}, tensor_stats=stats), batches(1), model)
    assert [row["name"] for row in rows("run/dump/_params")] == ["head.weight"]
    names = [event["name"] for event in read_events("run", "tensor_stats")]
    assert names == ["param_grad:head.weight", "param:head.weight"]


def test_keys_that_the_loop_pops_are_still_dumped():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = config(dump={"fields": {**HEAD, "text": "batch:text"}})
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for batch in monitor.batches(batches(2, size=1)):
            del batch["id"], batch["text"]
            model(**batch).sum().backward()
            optimizer.step()
    found = [(row["id"], row["content"], row["text"]) for row in rows()]
    assert found == [(str(n), f"sample {n}", f"sample {n}") for n in range(2)]


def test_gradients_under_a_grad_scaler_come_with_its_scale(device):
    model, scaler = Net().to(device), torch.amp.GradScaler(device.type, 8.0, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor(config(dump={"fields": {"dy": "grad:head"}}), model, optimizer) as monitor:
        for batch in monitor.batches(batches(3, size=1, device=device)):
            scaler.scale(model(batch["x"]).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [(row["loss_scale"], row["dy"]) for row in rows()] == [(s, [s, s]) for s in (8, 16, 32)]


def test_a_column_that_comes_after_the_first_file_is_not_lost(monkeypatch):
    monkeypatch.setattr(parquet_parts, "PART_BYTES", 1)
    monkeypatch.setattr(parquet_parts, "SMALL_BYTES", 1)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = config(dump={"fields": {**HEAD, "dy": "grad:head"}})
    with opwatch.Monitor(settings, model, optimizer) as monitor:
        for batch in monitor.batches(batches(1, size=1), training=False):
            model(batch["x"])
        for batch in monitor.batches(batches(1, size=1)):
            model(batch["x"]).sum().backward()
            optimizer.step()
    assert pd.read_parquet("run/dump").dy.isna().tolist() == [True, False]
    query = "SELECT dy FROM 'run/dump/*.parquet'"
    assert pytest.importorskip("duckdb").sql(query).fetchall() == [(None,), ([1, 1],)]


def test_a_large_parameter_comes_in_pieces(monkeypatch):
    monkeypatch.setattr(parquet, "PIECE", 10)
    model = train(config(dump={"params": ["body.weight"]}), batches(1))
    pieces = rows("run/dump/_params")
    assert [piece["start"] for piece in pieces] == [0, 10, 20]
    assert [v for piece in pieces for v in piece["values"]] == model.body.weight.flatten().tolist()
