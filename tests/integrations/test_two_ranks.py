"""Both callbacks under DDP. One test, since each rank has to import both libraries."""

import os
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import opwatch
from gloo_ranks import run_ranks
from support import read_events
from trainer_runs import DUMPED, QUANTIZED, Net, Samples, config, dumped, observers, steps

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


def both(rank, world):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    return under_hugging_face(), under_lightning()


def test_each_rank_resumes_its_own_state_and_rank_0_logs_every_finding():
    (hugging_face, lightning), (other_hugging_face, other_lightning) = run_ranks(2, both)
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
