"""The trainers on two ranks. They share one launch, since each rank has to import them all."""

import contextlib
import json
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, default_collate

import opwatch
from helpers.dump_support import rows
from helpers.gloo_ranks import run_ranks
from helpers.support import read_events
from helpers.trainer_runs import (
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


class Shard(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def uneven(samples, size=2, accumulation=2):
    """This rank's loader, and each step's samples on all ranks. The last step is one sample."""
    shards, per_step = (samples[:9], samples[9:12]), size * accumulation
    steps = [[s for each in shards for s in each[at : at + per_step]] for at in (0, 4, 8)]
    return DataLoader(Shard(shards[dist.get_rank()]), size), steps


def descend(model, steps, loss_of):
    """The weights of one process that takes each step's samples as one batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for samples in steps:
        optimizer.zero_grad()
        loss_of(default_collate(samples)).backward()
        optimizer.step()
    return list(model.parameters())


def outcome(callback, trainer):
    return observers(callback.monitor), [p.tolist() for p in trainer.model.parameters()]


def under_hugging_face():
    tests = runpy.run_path(str(HERE / "test_hugging_face.py"))

    class Reducing(tests["Logs"]):
        def on_log(self, args, state, control, logs, **kwargs):
            dist.all_reduce(torch.ones(len(logs)))
            super().on_log(args, state, control, logs, **kwargs)

    Callback, logs, last = tests["OpwatchCallback"], Reducing(), Reducing()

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
    with pytest.raises(opwatch.SpikeError):
        train(Callback(config("hf-spiked", spiking={"use": Spiking})), spiked := Reducing())
    assert spiked.seen["opwatch/problem"] == {1: 1}
    return expected[0], [each.seen.get("opwatch/nonfinite") for each in (logs, last)]


def balanced_under_hugging_face():
    """Once with a loss that is a mean, and once with one that Trainer divides by all tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tests = runpy.run_path(str(HERE / "test_hugging_face.py"))

    def language_model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        return LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))

    tokens = [(torch.arange(6) * n + 1) % 16 for n in range(12)]
    texts = [{"input_ids": t, "labels": t.where(t != 3, -100)} for t in tokens]
    numbers = [{"x": each["x"], "labels": each["labels"]} for each in Samples(12)]
    for make, samples in (lambda: Net(0), numbers), (language_model, texts):
        loader, steps = uneven(samples)
        callback = tests["OpwatchCallback"]({"run_dir": "hf-balanced", "plugins": {"balance": {}}})
        options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 5, "ddp_backend": "gloo"}
        trainer = tests["trainer_of"](callback, model=make().eval(), data=loader.dataset, **options)
        trainer.get_train_dataloader = lambda loader=loader: loader
        trainer.train()
        alone = make()
        expected = descend(alone, (steps * 2)[:5], lambda batch, m=alone: m(**batch)["loss"])
        torch.testing.assert_close(list(trainer.model.parameters()), expected)


def balanced_under_lightning():
    tests = runpy.run_path(str(HERE / "test_lightning.py"))

    class Descending(tests["Module"]):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    loader, steps = uneven(list(Samples(12)))
    callback = tests["OpwatchCallback"](config("pl-balanced", balance={}, dump=DUMPED))
    options = {"strategy": "ddp", "devices": 2, "max_epochs": 2, "gradient_clip_val": None}
    module, alone = Descending(0), Descending(0)
    tests["trainer_of"](callback, **options).fit(module, loader, DataLoader(Samples(2), 2))
    torch.testing.assert_close(list(module.parameters()), descend(alone, steps * 2, alone.loss))


def saved_alone_under_lightning():
    """Rank 0 fails. Lightning writes its file, and only then waits for the others."""
    tests = runpy.run_path(str(HERE / "test_lightning.py"))

    class Failing(tests["Module"]):
        def on_train_batch_start(self, batch, number):
            if number == 2:
                if self.global_rank:
                    dist.barrier()
                raise MemoryError

    def fit(name, module, *callbacks, resume=None):
        callback = tests["OpwatchCallback"](config(name, fake_quant=QUANTIZED))
        trainer = tests["trainer_of"](callback, *callbacks, strategy="ddp", devices=2)
        trainer.fit(module, DataLoader(Samples(), 2), ckpt_path=resume)

    saver = tests["ModelCheckpoint"]("alone", "failed", save_on_exception=not dist.get_rank())
    patience = mock.patch("opwatch.integrations.lightning.AFTER_ERROR_S", 0.1)
    with patience, pytest.raises(MemoryError):
        fit("pl-failed", Failing(0), saver)
    fit("pl-after-failure", tests["Module"](0), resume="alone/failed.ckpt")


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
    spiked = tests["TensorBoardLogger"]("board", version=1)
    with pytest.raises(opwatch.SpikeError):
        fit(Callback(config("pl-spiked", spiking={"use": Spiking})), logger=spiked, **options)
    assert dist.get_rank() or tests["board"](spiked.log_dir)["opwatch/problem"] == {0: 1}
    return expected[0], dist.get_rank() or tests["board"](logger.log_dir)["opwatch/nonfinite"]


class Spiking:
    """Like `spike_check`, it tells of a spike on that rank alone, and raises on all."""

    def __init__(self, config, context):
        self.context = context

    @opwatch.hookimpl
    def before_update(self):
        if self.context.rank:
            self.context.report_problem("bad_batch", "A spike.", "Look.", action="raise")
        raise opwatch.SpikeError("a spike")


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
    balanced_under_hugging_face()
    balanced_under_lightning()
    saved_alone_under_lightning()
    runs = under_hugging_face, under_lightning, under_accelerate, under_fsdp2
    return [run() for run in runs]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("launch")):
        Path("watch.yaml").write_text(json.dumps(config("accelerate", fake_quant=QUANTIZED)))
        results = zip(*run_ranks(2, all_trainers, seconds=280), strict=True)
    return folder, dict(zip(("hf", "pl", "accelerate", "fsdp"), results, strict=True))


@pytest.fixture
def results(launch, monkeypatch):
    """By trainer and rank."""
    monkeypatch.chdir(launch[0])
    return launch[1]


def test_each_rank_resumes_its_own_state_and_every_finding_is_logged(results):
    (hugging_face, other_hugging_face), (lightning, other_lightning) = results["hf"], results["pl"]
    assert hugging_face[0] != other_hugging_face[0]
    assert lightning[0] != other_lightning[0]
    assert hugging_face[1] == other_hugging_face[1] == [{2: 1}, {2: 1}]
    assert lightning[1] == {1: 1, 3: 2}
    for run_dir in ("hf", "pl"):
        found = read_events(run_dir, "nonfinite")[0]
        assert (found["rank"], found["step"], found["op"]) == (1, 1, "aten.log")
        assert found["samples"] == [f"doc-{BAD}"]
        assert steps(run_dir) == [0, 1, 2, 3] * 2
    assert sorted(dumped("dispatched")[1]) == list(range(8, 16))


def test_balance_uses_each_sample_of_uneven_shards_once(results):
    by_step = [sorted(each) for _, each in sorted(dumped("pl-balanced").items())]
    assert by_step == [[0, 1, 2, 3, 9, 10, 11], [4, 5, 6, 7], [8]] * 2
    assert steps("hf-balanced", attempt=1) == [*range(5)] * 2
    assert not warnings("pl-balanced") and not warnings("hf-balanced")


def test_a_checkpoint_that_one_rank_saves_alone_has_its_state(results):
    [missing] = read_events("pl-after-failure", "state_missing")
    assert missing["rank"] == 1 and "takes rank 0's" in missing["message"]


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
