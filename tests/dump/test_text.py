"""`format: text` against Paddle's own files, and the traps that those avoid."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import opwatch
from helpers.dump_support import batches, config, train
from opwatch_plugins.dump import sampling

CASES = json.loads((Path(__file__).parent / "dump.json").read_text())["cases"]
PART = Path("run/dump/part-000-00000")


def tensor(values, dtype):
    parse = float if dtype.startswith("float") else int
    return torch.from_numpy(np.array([parse(value) for value in values], dtype))


def paddle_batches(case, device):
    for start in range(0, 20, case["batch_size"]):
        cut = slice(start, start + case["batch_size"])
        batch = {key: case[key][cut] for key in ("ins_ids", "contents") if case[key]}
        for name, field in case["fields"].items():
            if "rows" in field:
                rows = [tensor(row, field["dtype"]).to(device) for row in field["rows"][cut]]
                batch[name] = rows if field.get("ragged") else torch.stack(rows)
        yield batch


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_paddles_recordings(case, device, monkeypatch):
    expected = case["text"]
    if case["mode"] == 2:
        # Paddle picks the same rows of every batch, which we must not. So take its choice.
        ids = case["ins_ids"][: case["batch_size"]]
        chosen = np.array([row for row, name in enumerate(ids) if f"{name}\t" in expected])
        monkeypatch.setattr(sampling, "at_random", lambda size, *_: chosen[chosen < size])
    for (value,) in case["fields"].get("i32", {}).get("rows", []):
        expected = expected.replace("unsupported type", str(value), 1)
    model = torch.nn.Module()
    for name, saved in case["params"].items():
        values = tensor(saved["values"], saved["dtype"]).view(saved["shape"])
        model.register_parameter(name, torch.nn.Parameter(values.to(device)))
    options = {
        "mode": ["all", "hash", "random", "simple"][case["mode"]],
        "interval": case["dump_interval"],
        "fields": {n: f"batch:{n}" for n in case["dump_fields"] if "rows" in case["fields"][n]},
        "params": list(case["params"]),
        "format": "text",
    }
    settings = config(dump=options)
    settings["sample_id"] = "ins_ids" if case["ins_ids"] else None
    settings["sample_content"] = "contents" if case["contents"] else None
    with opwatch.Monitor(settings, model) as monitor:
        for _ in monitor.batches(paddle_batches(case, device)):
            pass
    assert PART.read_bytes() == expected.encode()


def dumped(batch, **options):
    fields = {name: f"batch:{name}" for name in batch if name not in ("id", "text")}
    with opwatch.Monitor(config(dump={"fields": fields, "format": "text", **options})) as monitor:
        list(monitor.batches([{"id": [1, 2], "text": ["a", "b"], **batch}]))
    return PART.read_bytes().decode()


def test_what_paddle_cannot_print():
    batch = {
        "half": torch.tensor([0.1, -65504]).half(),
        "brain": torch.tensor([1 / 3, math.inf]).bfloat16(),
        "int": torch.tensor([-1, 7], dtype=torch.int32),
        "flag": torch.tensor([True, False]),
        "cube": torch.arange(8).view(2, 2, 2),
        "none": torch.zeros(2, 0),
    }
    assert dumped(batch) == (
        "1\ta\thalf:1:0.0999756\tbrain:1:0.333984\tint:1:-1\tflag:1:1\tcube:4:0,1,2,3\tnone:0:\n"
        "2\tb\thalf:1:-65504\tbrain:1:inf\tint:1:7\tflag:1:0\tcube:4:4,5,6,7\tnone:0:\n"
    )


def test_simple_mode_keeps_huge_numbers_ragged_rows_and_columns():
    batch = {"r": [torch.tensor([]), torch.ones(2)], "x": torch.tensor([-(2.0**127), 1e-9])}
    assert dumped(batch, mode="simple") == f"\t-{2**127}.000000000\n1.000000000 1.000000000\t0\n"


def test_a_long_row_is_whole():
    line = dumped({"x": torch.arange(6000).view(2, -1)}).splitlines()[1]
    assert line == "2\tb\tx:3000:" + ",".join(map(str, range(3000, 6000)))


def test_ids_and_content_cannot_break_a_record():
    batch = {"id": ["a\tb", "c\\t\udcff"], "text": ["1\r\n2", "é\u2028"], "x": torch.ones(2)}
    assert dumped(batch).splitlines() == [
        "a\\tb\t1\\r\\n2\tx:1:1",
        "c\\\\t\\udcff\té\\u2028\tx:1:1",
    ]


def test_a_new_attempt_has_its_own_file_and_trims_a_torn_record():
    settings = config(dump={"fields": {"y": "module:head"}, "format": "text"})
    train(settings, batches(2))
    whole = PART.read_bytes()
    PART.write_bytes(whole + b"16\tsample 16\ty:2:0.")
    train(settings, batches(2))
    assert PART.read_bytes() == PART.with_name("part-000-00001").read_bytes() == whole
