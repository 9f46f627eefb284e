"""`dump` and `tensor_stats` on two gloo processes, which run every scenario once."""

import pytest
import torch

from helpers.dump_children import ranked
from helpers.dump_support import batches, config, in_children, rows, train
from helpers.support import read_events


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert in_children(ranked, (0, folder), (1, folder)) == [0, 0]
    return folder


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_each_sample_once_and_whole_parameters_once(runs, name):
    alone = train(config(), batches(3, size=16))
    found = sorted((int(row["id"]), row["rank"], row["step"]) for row in rows(runs / name / "dump"))
    assert found == [(i, i // 8 % 2, i // 16) for i in range(48)]
    params = rows(runs / name / "dump" / "_params")
    keys = [(row["step"], row["rank"], row["name"]) for row in params]
    assert keys == [(step, 0, key) for step in range(3) for key, _ in alone.named_parameters()]
    for row in params[-4:]:
        values = torch.tensor(row["values"]).view(row["shape"])
        torch.testing.assert_close(values, alone.get_parameter(row["name"]).detach())


def test_text_has_a_file_for_each_rank(runs):
    files = {path.name: path.read_text() for path in (runs / "text" / "dump").iterdir()}
    counts = {name: (text.count("\ty:2:"), text.count("\n(0,")) for name, text in files.items()}
    assert counts == {"part-000-00000": (24, 12), "part-001-00000": (24, 0)}


def test_a_rank_that_stopped_still_lends_its_shards(runs):
    assert [event["rank"] for event in read_events(runs / "stopped", "dump_stopped")] == [0]
    assert len(read_events(runs / "stopped", "step")) == 40


def test_one_data_group_writes(runs):
    assert {row["rank"] for row in rows(runs / "groups" / "dump")} == {0}


def test_statistics_under_fsdp_are_of_each_ranks_shard(runs):
    def records(name):
        events = read_events(runs / name, "tensor_stats")
        return [e for e in events if (e["step"], e["name"]) == (2, "param_grad:body.weight")]

    whole, shards = records("ddp")[0], records("fsdp")
    assert [(e["rank"], e["shape"], e["numel"]) for e in shards] == [
        (r, [6, 4], 12) for r in (0, 1)
    ]
    assert sum(e["l2"] ** 2 for e in shards) == pytest.approx(whole["l2"] ** 2, rel=1e-5)
