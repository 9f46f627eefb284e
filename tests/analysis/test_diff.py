import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from helpers.gloo_ranks import run_ranks
from helpers.recorded_runs import DUMP, HOSTILE, STATS, samples, train
from opwatch.analysis.diff import dumps, stats, values
from opwatch.analysis.diff.result import Tolerance

EXACT = Tolerance(0, 0, exact=True)


@pytest.fixture
def diff(cli):
    def diff(*arguments):
        status, out, err = cli("diff", *arguments, "--json")
        assert status in (0, 1), err
        found = json.loads(out)
        assert found["alike"] == (status == 0)
        assert cli("diff", *arguments)[0] == status
        return found

    return diff


def nudge(step, model):
    if step == 3:
        model.head.weight[0, 2] += 1e-5


def where(found):
    return found["first"]["step"], found["first"]["name"], found["first"]["reason"]


@pytest.mark.parametrize("format", ["events", "parquet"])
def test_the_first_tensor_in_execution_order(diff, cli, monkeypatch, format):
    monkeypatch.setattr(stats, "RECORDS_AT_ONCE", 30)
    train("a", {"tensor_stats": STATS})
    train("same", {"stats": STATS | {"use": "tensor_stats", "format": format}})
    train("b", {"tensor_stats": STATS | {"format": format}}, before=nudge)
    same = diff("a", "same")
    assert (same["alike"], same["first"], same["differing"]) == (True, None, 0)
    found = diff("a", "b")
    assert where(found) == (3, "module:head", "bits")
    assert found["compared"] == same["compared"]
    assert found["first_loss"]["step"] == 3
    sizes = [tensor["largest"] for tensor in found["most_different"]]
    assert sizes == sorted(sizes, reverse=True)
    assert "module:root" not in [tensor["name"] for tensor in found["most_different"]]
    assert "First at step 3 on rank 0, in module:head" in cli("diff", "a", "b")[1]
    assert diff("a", "b", "--rtol", "1e-2")["alike"]
    assert diff("a", "b", "--atol", "1e-3")["alike"]
    assert where(diff("a", "b", "--rtol", "1e-8")) == (3, "module:head", "statistics")
    assert "  fingerprint  " in cli("diff", "a", "b")[1]
    assert "  fingerprint  " not in cli("diff", "a", "b", "--rtol", "1e-8")[1]


def test_only_a_fingerprint_sees_a_permutation(diff):
    swapped = samples()
    swapped[8], swapped[9] = swapped[9], swapped[8]
    for fingerprint in True, False:
        plugins = {"tensor_stats": {"select": ["batch:x"], "fingerprint": fingerprint}}
        a, b = train(f"a{fingerprint}", plugins), train(f"b{fingerprint}", plugins, swapped)
        first = diff(a, b)["first"]
        assert (first and first["step"]) == (2 if fingerprint else None)


def test_float32_against_bfloat16(diff, cli):
    plugins = {"tensor_stats": STATS, "dump": DUMP | {"params": ["*"]}}
    train("a", plugins)
    train("b", plugins, bf16=True)
    assert where(diff("a", "b")) == (0, "module:body.fc", "bits")
    assert "--rtol" in cli("diff", "a", "b")[1]
    assert diff("a", "b", "--rtol", "0.05", "--atol", "0.02")["alike"]
    assert not diff("a", "b", "--rtol", "1e-4")["alike"]


def test_a_nan_differs_under_any_tolerance_but_equals_itself(diff):
    data = samples()
    data[9]["x"] = data[9]["x"] - 100
    plugins = {"tensor_stats": STATS, "dump": DUMP | {"params": ["*"]}}
    train("a", plugins, lr=0)
    train("b", plugins, data, lr=0)
    assert where(diff("a", "b", "--rtol", "1e9")) == (2, "module:root", "nonfinite")
    assert diff("b", "b")["alike"]
    assert diff("b", "b", "--rtol", "0")["alike"]


def test_configs_versions_and_lengths(diff, cli):
    train("a", {"tensor_stats": STATS})
    file = train("b", {"tensor_stats": {"every_steps": 2}}, samples()[:16]) / "events-000.jsonl"
    file.write_text(file.read_text().replace(torch.__version__, "9.9"))
    found = diff("a", "b")
    settings = {row["key"]: (row["a"], row["b"]) for row in found["settings"]}
    assert found["alike"]
    assert settings["config.plugins.tensor_stats.every_steps"] == (1, 2)
    assert settings["versions.torch"] == (torch.__version__, "9.9")
    assert "config.run_dir" not in settings
    out = cli("diff", "a", "b")[1]
    assert "A has steps 0 to 5 and B has steps 0 to 3" in out
    assert "statistics only in A" in out


def test_a_loss_that_differs_between_recorded_steps(diff):
    plugins = {"tensor_stats": STATS | {"every_steps": 100}}
    found = diff(train("a", plugins), train("b", plugins, before=nudge))
    assert (found["alike"], found["first"], found["first_loss"]["step"]) == (False, None, 3)


def _dump_on_ranks(rank, world):
    train("ranks", {"dump": DUMP}, samples()[rank::world], lr=0, epochs=2)


def test_dumps_in_many_files(diff, monkeypatch):
    plugins = {"dump": DUMP | {"params": ["*"]}}
    for run, data in ("a", samples()), ("b", samples()[::-1]):
        for step in range(6):  # each attempt has files of its own
            train(run, plugins, data[4 * step : 4 * step + 4], lr=0, start_step=step)
    for values_at_once in 1, 150, 10**6:
        monkeypatch.setattr(dumps, "VALUES_AT_ONCE", values_at_once)
        found = diff("a", "b", "--rtol", "1e-6")
        assert (found["alike"], found["compared"]) == (
            True,
            {"stats": 0, "fields": 48, "params": 24},
        )


def test_fields_pair_by_id_in_any_order_and_on_any_ranks(diff, cli):
    shuffled = random.Random(0).sample(samples(), 24)
    train("a", {"dump": DUMP}, lr=0, epochs=2)
    train("shuffled", {"other": DUMP | {"use": "dump"}}, shuffled, lr=0, epochs=2)
    run_ranks(2, _dump_on_ranks)
    for other in "shuffled", "ranks":
        found = diff("a", other, "--rtol", "1e-6")
        assert (found["alike"], found["compared"]["fields"]) == (True, 96)
    next(sample for sample in shuffled if sample["id"] == "s13")["x"][2] += 1
    found = diff("a", train("changed", {"dump": DUMP}, shuffled, lr=0), "--rtol", "1e-6")
    assert where(found) == (3, "x", "values")
    assert (found["first"]["id"], found["first"]["index"], found["differing"]) == ("s13", 2, 2)
    assert found["notes"][-1] == "24 dumped samples only in A"
    assert "the field x of sample s13" in cli("diff", "a", "changed")[1]
    step_b = [sample["id"] for sample in shuffled].index("s13") // 4
    out = cli("diff", "a", "changed", "--rtol", "1e-6")[1]
    assert f"B had that sample at step {step_b} on rank 0." in out


def test_a_sample_pairs_with_its_own_epoch(diff):
    train("a", {"dump": DUMP}, epochs=3)
    train("b", {"dump": DUMP | {"start_step": 7}}, epochs=3)
    found = diff("a", "b")
    assert (found["alike"], found["compared"]["fields"]) == (True, 2 * 4 * 11)


def test_fields_without_ids_and_parameters(diff):
    plugins = {"dump": DUMP | {"mode": "simple"}}
    found = diff(train("a", plugins), train("b", plugins, before=nudge))
    assert where(found) == (3, "score", "values")
    assert "sample_id" in found["notes"][0]
    plugins = {"dump": {"params": ["head.weight"]}}
    found = diff(train("c", plugins, lr=0), train("d", plugins, before=nudge, lr=0))
    assert (*where(found), found["first"]["index"]) == (3, "param:head.weight", "values", 2)


def _drift(rank, world):
    train("alike", {"tensor_stats": STATS}, samples()[rank::world], epochs=3)
    tamper = nudge if rank == 0 else None
    train("drifted", {"tensor_stats": STATS}, samples()[rank::world], epochs=3, before=tamper)


def test_ranks(diff, cli):
    run_ranks(3, _drift)
    assert diff("alike", "--ranks")["alike"]
    found = diff("drifted", "--ranks")
    assert (*where(found), found["drifted_ranks"]) == (3, "param:head.weight", "bits", [0])
    assert "Rank 0 drifted" in cli("diff", "--ranks", "drifted")[1]


def _shard(rank, world):
    from torch.distributed.fsdp import fully_shard

    import opwatch

    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with opwatch.Monitor({"run_dir": "run", "plugins": {"tensor_stats": {}}}, model, optimizer):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


def test_shards_are_not_replicas(cli):
    run_ranks(2, _shard)
    status, _, err = cli("diff", "run", "--ranks")
    assert (status, "FSDP" in err) == (2, True)


def test_nothing_to_compare_and_bad_calls(cli):
    train("a", {})
    train("b", {"tensor_stats": {}})
    for arguments, words in [
        (["a", "b"], "fingerprint: true"),
        (["b", "--ranks"], "has one rank"),
        (["a"], "two run folders"),
        (["b", "b", "--ranks"], "two run folders"),
        (["b", "b", "--rtol", "nan"], "--rtol must be"),
        (["b", "b", "--atol=-1"], "--atol must be"),
    ]:
        status, out, err = cli("diff", *arguments)
        assert (status, out) == (2, "")
        assert words in err


def test_names_stay_text(cli):
    train("a", {"tensor_stats": STATS}, name=HOSTILE)
    train("b", {"tensor_stats": STATS}, name=HOSTILE, bf16=True)
    out = cli("diff", "a", "b")[1]
    assert "\\x1b[31m\\n%{x}" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("seed", range(20))
def test_ragged_rows_compare_as_python_lists_do(seed):
    rng = random.Random(seed)

    def row(depth):
        if depth == 0:
            return rng.choice([0.5, 1.0, math.inf, math.nan])
        return [row(depth - 1) for _ in range(rng.randrange(3))]

    depth = seed % 4
    a = [row(depth) for _ in range(40)]
    b = [each if rng.random() < 0.5 else row(depth) for each in a]
    rows = values.compare(pa.array(a), pa.array(b), EXACT)
    assert rows.differs.tolist() == [repr(x) != repr(y) for x, y in zip(a, b, strict=True)]
    assert np.array_equal(rows.size > 0, rows.differs)


def test_integers_and_text_get_no_tolerance():
    loose = Tolerance(1, 1, exact=False)
    for a, b in ([2**62, 1], [2**62 + 1, 1]), (["a", "b"], ["c", "b"]):
        assert values.compare(pa.array(a), pa.array(b), loose).differs.tolist() == [True, False]
    assert values.compare(pa.array([[1.0]]), pa.array([1.0]), loose).differs.tolist() == [True]
