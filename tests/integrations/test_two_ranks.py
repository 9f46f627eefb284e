"""The trainers on two ranks. They share one launch, since each rank has to import them all."""

import contextlib
import json
import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

import opwatch
from dump_support import rows
from gloo_ranks import run_ranks
from support import read_events
from trainer_runs import (
    DUMPED,
    QUANTIZED,
    Net,
    Samples,
    config,
    dumped,
    observers,
    snippets,
    steps,
    warnings,
)

HERE = Path(__file__).parent
PLUGINS = {"fake_quant": QUANTIZED, "nan_check": {"mode": "replay", "action": "skip"}}
RAISING = {"nan_check": {"mode": "replay"}}
BAD = 11  # in step 1, on rank 1


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(Samples())


def outcome(callback, trainer):
    return observers(callback.monitor), [p.tolist() for p in trainer.model.parameters()]


def under_hugging_face():
    tests = runpy.run_path(str(HERE / "test_hugging_face.py"))
    Callback, logs, last = tests["OpwatchCallback"], tests["Logs"](), tests["Logs"]()

    def train(*callbacks, **options):
        options = {"data": Samples(32, [BAD]), "ddp_backend": "gloo", "logging_steps": 3} | options
        return tests["trained"](*callbacks, model=Net(0), **options)

    whole, rest = Callback(config("hf", **PLUGINS)), Callback(config("hf-rest", **PLUGINS))
    expected = outcome(whole, train(whole, logs, save_strategy="steps", save_steps=3))
    dist.barrier()
    assert outcome(rest, train(rest, resume="out/checkpoint-3")) == expected
    train(Callback(config("dispatched", dump=DUMPED)), data=Streamed(), max_steps=2)
    with pytest.raises(opwatch.NonFiniteError):
        train(Callback(config("hf-raised", **RAISING)), last)
    return expected[0], [each.seen.get("opwatch/nonfinite") for each in (logs, last)]


def under_lightning():
    tests = runpy.run_path(str(HERE / "test_lightning.py"))
    Callback, logger = tests["OpwatchCallback"], tests["TensorBoardLogger"]("board", version=0)

    def fit(*callbacks, resume=None, **options):
        trainer = tests["trainer_of"](*callbacks, strategy="ddp", devices=2, **options)
        samples = list(Samples(16, [BAD]))[dist.get_rank() :: 2]
        loaders = DataLoader(samples, 2), DataLoader(Samples(2), 2)
        trainer.fit(tests["Module"](0), *loaders, ckpt_path=resume)
        return trainer

    options = {"max_epochs": 2, "use_distributed_sampler": False}
    whole, rest = Callback(config("pl", **PLUGINS)), Callback(config("pl-rest", **PLUGINS))
    saver = tests["ModelCheckpoint"](".", "{step}", save_top_k=-1)
    expected = outcome(whole, fit(whole, saver, logger=logger, **options))
    assert outcome(rest, fit(rest, resume="step=2.ckpt", **options)) == expected
    return expected[0], dist.get_rank() or tests["board"](logger.log_dir)["opwatch/nonfinite"]


def under_accelerate():
    """The manual's code: an epoch, a checkpoint and another epoch, which is then run again."""
    from accelerate import Accelerator

    set_up, epoch = snippets("Accelerate")

    def run(resumed):
        model, accelerator = Net(0), Accelerator(cpu=True, gradient_accumulation_steps=2)
        names = {"opwatch": opwatch, "torch": torch, "accelerator": accelerator, "model": model}
        names["optimizer"] = torch.optim.AdamW(model.parameters(), lr=0.01)
        names["loader"] = DataLoader([s | {"id": n} for n, s in enumerate(Samples())], 2)
        exec(set_up, names)
        loader = names["loader"]

        def two_epochs():
            yield from loader
            accelerator.save_state("saved")
            yield from loader

        if resumed:
            accelerator.load_state("saved")
        else:
            names["loader"] = two_epochs()
        exec(epoch, names)
        accelerator.wait_for_everyone()
        return observers(names["monitor"]), [p.tolist() for p in model.parameters()]

    expected = run(resumed=False)
    assert run(resumed=True) == expected
    return expected[0]


def under_fsdp2():
    tests = runpy.run_path(str(HERE / "test_lightning.py"))
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Sharded(tests["Module"]):
        def configure_model(self):
            for layer in self.body, self.head:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def fit(*callbacks, bad=(BAD,), resume=None):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        options = {"use_distributed_sampler": False, "gradient_clip_val": None, "max_epochs": 2}
        trainer = tests["trainer_of"](*callbacks, strategy=strategy, devices=2, **options)
        samples = list(Samples(16, bad))[dist.get_rank() :: 2]
        trainer.fit(Sharded(0), DataLoader(samples, 2), ckpt_path=resume)
        return [p.full_tensor().tolist() for p in trainer.model.parameters()]

    Callback = tests["OpwatchCallback"]
    observing = {"dump": DUMPED | {"params": ["head.weight"]}, "tensor_stats": {}}
    watched = fit(Callback(config("fsdp-clean", nan_check={}, **observing)), bad=())
    assert watched == fit(bad=())
    whole, rest = (Callback(config(name, **PLUGINS, **observing)) for name in ("fsdp", "fsdp-rest"))
    weights = fit(whole, tests["ModelCheckpoint"]("shards", "{step}", save_top_k=-1))
    assert fit(rest, resume="shards/step=2.ckpt") == weights
    assert observers(rest.monitor) == observers(whole.monitor)
    return observers(whole.monitor), weights


def all_trainers(rank, world):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    runs = under_hugging_face, under_lightning, under_accelerate, under_fsdp2
    return [run() for run in runs]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("launch")):
        Path("watch.yaml").write_text(json.dumps(config("accelerate", fake_quant=QUANTIZED)))
        results = zip(*run_ranks(2, all_trainers), strict=True)
    return folder, dict(zip(("hf", "pl", "accelerate", "fsdp"), results, strict=True))


@pytest.fixture
def results(launch, monkeypatch):
    """By trainer and rank."""
    monkeypatch.chdir(launch[0])
    return launch[1]


def test_each_rank_resumes_its_own_state_and_rank_0_logs_every_finding(results):
    (hugging_face, other_hugging_face), (lightning, other_lightning) = results["hf"], results["pl"]
    assert hugging_face[0] != other_hugging_face[0]
    assert lightning[0] != other_lightning[0]
    assert hugging_face[1] == [{2: 1}, {2: 1}]
    assert other_hugging_face[1] == [None, None]
    assert lightning[1] == {1: 1, 3: 2}
    for run_dir in ("hf", "pl"):
        found = read_events(run_dir, "nonfinite")[0]
        assert (found["rank"], found["step"], found["op"]) == (1, 1, "aten.log")
        assert found["samples"] == [f"doc-{BAD}"]
        assert steps(run_dir) == [0, 1, 2, 3] * 2
    assert sorted(dumped("dispatched")[1]) == list(range(8, 16))


def test_accelerate_resumes_each_ranks_own_state(results):
    assert results["accelerate"][0] != results["accelerate"][1]
    assert steps("accelerate", attempt=1) == [2, 3] * 2
    assert not warnings("accelerate")


def test_lightning_skips_dumps_and_resumes_under_fsdp2(results):
    (observed, weights), (other_observed, _) = results["fsdp"]
    assert observed != other_observed
    found = [
        (e["rank"], e["step"], e["op"], e["samples"]) for e in read_events("fsdp", "nonfinite")
    ]
    assert found == [(1, step, "aten.log", [f"doc-{BAD}"]) for step in (1, 3)]
    assert [e["skipped"] for e in read_events("fsdp", "step")] == [False, True] * 4
    assert sorted(dumped("fsdp")[2]) == list(range(8))
    assert [rows("fsdp/dump/_params")[-1]["values"]] == weights[2]
    assert steps("fsdp-rest") == [2, 3] * 2
    assert not warnings("fsdp-clean")
