"""Trains one small model under DeepSpeed and FSDP1, and checks what the plugins make of it.

A setup is a few words: `zero0` to `zero3`, `fsdp1` or `fsdp2`, and then any of `bf16`, `fp16`,
`wide` (float32 gradients), `offload`, `orig` (`use_orig_params`), `keep` (`SHARD_GRAD_OP`),
`whole` (`NO_SHARD`), `fused`, `accumulate`, `direct` (`loss.backward()` under DeepSpeed), and
`accelerate`, `trainer` or `lightning`. Every check is made on all ranks of one job.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import os
import time
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import opwatch
from helpers.dump_support import rows
from helpers.support import read_events
from opwatch.config.default import DEFAULT

STEPS, BAD_STEP, SIZE, LIMIT = 4, 2, 3, 0.5
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_folders = itertools.count()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 9), nn.Linear(9, 7)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


class Model(nn.Module):
    """No size is even. A first feature of -99 makes a NaN, and a second of 0 one in backward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(5, 7)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.frozen = nn.Sequential(nn.Linear(7, 7).requires_grad_(False))
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.stem.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, labels):
        x, labels = x.to(self.gain.dtype), labels.float()
        self.seen += self.training
        root = (x[:, 1] * self.gain).square().sqrt()
        hidden = self.stem(x) + (x[:, :1] + 9).log()
        for block in self.blocks:
            hidden = block(hidden)
        output = (self.frozen(hidden) * self.head(x)).mean(1) + root
        return {"loss": (output.float() - labels).square().mean()}


NAMES = [name for name, _ in Model().named_parameters()]
TRAINED = [name for name in NAMES if "frozen" not in name]
FAULTS = {"forward": (0, -99.0), "backward": (1, 0.0)}


class Setup:
    def __init__(self, words):
        self.name, self.words = words, set(words.split())
        self.stage = next((int(word[4]) for word in self.words if word[:4] == "zero"), None)
        self.precision = next(iter(self.words & DTYPES.keys()), None)
        self.batches = 2 if "accumulate" in self else 1  # in a step
        self.first_scale = 8  # as a power of two
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        on_gpu = dist.get_backend() == "nccl"
        self.device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")

    def __contains__(self, word):
        return word in self.words

    @property
    def bad_sample(self):
        """The second of the last rank's first batch in the bad step."""
        return (BAD_STEP * self.batches * self.world + self.world - 1) * SIZE + 1

    def samples(self, fault=None, without_bad_step=False, steps=STEPS):
        """In the order in which the ranks take turns at them."""
        each_step = self.batches * self.world * SIZE
        values = torch.rand(steps * each_step, 6, generator=torch.Generator().manual_seed(1)) + 0.5
        if fault:
            values[self.bad_sample, FAULTS[fault][0]] = FAULTS[fault][1]
        return [
            {"id": n, "x": row[:5], "labels": row[5]}
            for n, row in enumerate(values)
            if not (without_bad_step and n // each_step == BAD_STEP)
        ]

    def loader(self, samples):
        batches = torch.arange(len(samples)).split(SIZE)[self.rank :: self.world]
        return DataLoader(samples, batch_sampler=[each.tolist() for each in batches])

    def optimizer(self, model):
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": trained[:2]}, {"params": trained[2:], "weight_decay": 0.1}]
        return torch.optim.AdamW(groups, lr=0.01, fused="fused" in self)

    def deepspeed_config(self):
        zero = {"stage": self.stage, "reduce_bucket_size": 100, "allgather_bucket_size": 1000}
        zero |= {"stage3_param_persistence_threshold": 8, "sub_group_size": 100}
        if "offload" in self:
            zero["offload_optimizer"] = {"device": "cpu"}
        return {
            "train_micro_batch_size_per_gpu": SIZE,
            "gradient_accumulation_steps": self.batches,
            "gradient_clipping": LIMIT,
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": "bf16" in self},
            "fp16": {
                "enabled": "fp16" in self,
                "initial_scale_power": self.first_scale,
                "hysteresis": 1,
            },
            "data_types": {"grad_accum_dtype": "fp32" if "wide" in self else None},
        }

    def fsdp_options(self):
        strategy = "SHARD_GRAD_OP" if "keep" in self else "NO_SHARD" if "whole" in self else None
        dtype = DTYPES.get(self.precision)
        return {
            "auto_wrap_policy": ModuleWrapPolicy([Block, nn.Sequential]),
            "device_id": self.device,
            "use_orig_params": "orig" in self,
            "sharding_strategy": fsdp.ShardingStrategy[strategy or "FULL_SHARD"],
            "mixed_precision": dtype and fsdp.MixedPrecision(dtype, dtype, dtype),
            "cpu_offload": fsdp.CPUOffload("offload" in self),
        }


# The ways to train. Each takes what gives a monitor for a model and an optimizer.


def under_deepspeed(setup, samples, watch, **changes):
    import deepspeed

    model, config = Model(), setup.deepspeed_config() | changes
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=setup.optimizer(model), config=config
    )
    try:
        with watch(engine, optimizer) as batches:
            for batch in batches(setup.loader(samples)):
                loss = engine(batch["x"].to(engine.device), batch["labels"].to(engine.device))
                if "direct" in setup:
                    engine.scale(loss["loss"]).backward()
                else:
                    engine.backward(loss["loss"])
                engine.step()
        return weights_of(engine)
    finally:
        engine.destroy()


def under_fsdp1(setup, samples, watch):
    model = fsdp.FullyShardedDataParallel(Model(), **setup.fsdp_options())
    optimizer = setup.optimizer(model)
    scaler = ShardedGradScaler(setup.device.type, 2.0**setup.first_scale, enabled="fp16" in setup)
    with watch(model, optimizer) as batches:
        for number, batch in enumerate(batches(setup.loader(samples)), 1):
            updates = number % setup.batches == 0
            with contextlib.nullcontext() if updates else model.no_sync():
                scaler.scale(model(batch["x"], batch["labels"])["loss"] / setup.batches).backward()
            if updates:
                scaler.unscale_(optimizer)
                model.clip_grad_norm_(LIMIT)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return weights_of(model)


@contextlib.contextmanager
def accelerate_on_any_device(setup):
    """Accelerate offers its engines only with an accelerator, though both run on gloo."""
    from accelerate import DistributedType, state

    def start(original, self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type is DistributedType.MULTI_CPU:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    kind = state.AcceleratorState
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(setup.device)))
        undo.callback(state.GradientState._reset_state)
        undo.callback(kind._reset_state, True)
        if setup.device.type == "cpu":
            backend = mock.Mock(return_value=("gloo", DistributedType.MULTI_CPU))
            undo.enter_context(mock.patch.object(state.PartialState, "_prepare_backend", backend))
            started = functools.partialmethod(
                lambda self, f, *a, **k: start(f, self, *a, **k), kind.__init__
            )
            undo.enter_context(mock.patch.object(kind, "__init__", started))
        yield


def fsdp_settings(setup, is_own_model):
    version = {"reshard_after_forward": True} if "fsdp2" in setup else {}
    layers = ["Block", "Sequential"] if is_own_model else ["LlamaDecoderLayer"]
    return version | {"transformer_layer_cls_to_wrap": layers}


def through_accelerate(setup, samples, watch):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    with accelerate_on_any_device(setup):
        if setup.stage is None:
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=1,
                auto_wrap_policy="transformer_based_wrap",
                transformer_cls_names_to_wrap=["Block", "Sequential"],
                use_orig_params="orig" in setup,
                sync_module_states=False,
            )
            engine = {"fsdp_plugin": plugin}
        else:
            engine = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=setup.deepspeed_config())}
        accelerator = Accelerator(
            mixed_precision=setup.precision, gradient_accumulation_steps=setup.batches, **engine
        )
        model = Model() if setup.stage is not None else accelerator.prepare(Model())
        loader = DataLoader(samples, SIZE)
        if setup.stage is None:
            optimizer, loader = accelerator.prepare(setup.optimizer(model), loader)
        else:
            model, optimizer, loader = accelerator.prepare(model, setup.optimizer(model), loader)
        with watch(model, optimizer) as batches:
            for batch in batches(loader):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch["x"], batch["labels"])["loss"])
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), LIMIT)
                    optimizer.step()
                    optimizer.zero_grad()
        return weights_of(model)


def trainer_for(setup, samples, callbacks=(), build=Model, **changes):
    from transformers import Trainer, TrainingArguments

    if setup.stage is None:
        config = {"version": 1 + ("fsdp2" in setup), "use_orig_params": "orig" in setup}
        config |= {"sync_module_states": False, "cpu_ram_efficient_loading": False}
        engine = {"fsdp": True, "fsdp_config": config | fsdp_settings(setup, build is Model)}
    else:
        engine = {"deepspeed": setup.deepspeed_config()}
    options = {
        "per_device_train_batch_size": SIZE,
        "gradient_accumulation_steps": setup.batches,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "max_grad_norm": LIMIT,
        "bf16": "bf16" in setup,
        "fp16": "fp16" in setup,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True):
        arguments = TrainingArguments("out", **options | engine | changes)
    data = {"train_dataset": samples, "eval_dataset": samples[: setup.world * SIZE]}
    return Trainer(build(), arguments, callbacks=list(callbacks), **data)


def through_trainer(setup, samples, watch):
    with accelerate_on_any_device(setup):
        trainer = trainer_for(setup, samples, watch.callbacks())
        trainer.train()
        return weights_of(trainer.model_wrapped)


def through_lightning(setup, samples, watch):
    """It wants a GPU for both engines. For FSDP1 that check can be switched off."""
    import lightning
    from lightning.pytorch import strategies
    from lightning.pytorch.trainer.connectors import accelerator_connector

    class Module(Model, lightning.LightningModule):
        def training_step(self, batch):
            return self(batch["x"], batch["labels"])["loss"]

        def configure_optimizers(self):
            return setup.optimizer(self)

        def on_train_end(self):
            self.weights = weights_of(self.trainer.strategy.model)

    def wrap(module):
        return fsdp.FullyShardedDataParallel(module, **setup.fsdp_options())

    if setup.stage is None:
        strategy = strategies.FSDPStrategy()
        strategy._setup_model = wrap
    else:
        config = setup.deepspeed_config()
        del config["gradient_accumulation_steps"]
        strategy = strategies.DeepSpeedStrategy(config=config)
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler"]
    options = dict.fromkeys(off, False) | {"accelerator": setup.device.type, "max_epochs": 1}
    options |= {"devices": setup.world, "accumulate_grad_batches": setup.batches}
    connector = accelerator_connector._AcceleratorConnector
    with mock.patch.object(connector, "_check_strategy_and_fallback"):
        callbacks = watch.callbacks("lightning")
        trainer = lightning.Trainer(strategy=strategy, callbacks=callbacks, **options)
        trainer.fit(module := Module(), setup.loader(samples))
    return module.weights


def weights_of(model):
    """Whole, from the engine's own copy in full precision, and with the buffer."""
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.summon_full_params(model):
            found = {name: p.detach().clone() for name, p in model.named_parameters()}
    elif isinstance(model, fsdp.FSDPModule):
        model.reshard()
        found = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
    else:
        from deepspeed.utils import safe_get_full_fp32_param as master

        trained = [(n, p) for n, p in model.module.named_parameters() if p.requires_grad]
        assert type(model).__name__ == "DeepSpeedEngine"
        found = {n: (p if (whole := master(p)) is None else whole).detach() for n, p in trained}
    return {name: found[name].float().cpu() for name in TRAINED} | {"seen": model.seen.cpu()}


class Watch:
    """Without plugins it does nothing. Unless `given`, the monitor finds what there is to watch."""

    def __init__(self, given=True, config=None, **plugins):
        self.folder, self._given = Path(f"run-{next(_folders)}"), given
        settings = {"run_dir": str(self.folder), "sample_id": "id", "plugins": plugins}
        self._config = plugins and settings | (config or {})

    @contextlib.contextmanager
    def __call__(self, model, optimizer):
        if not self._config:
            yield iter
            return
        with opwatch.Monitor(self._config, *(model, optimizer) * self._given) as self.monitor:
            yield self.monitor.batches

    def callbacks(self, trainer="transformers"):
        integration = importlib.import_module(f"opwatch.integrations.{trainer}")
        return [integration.OpwatchCallback(self._config)] if self._config else []

    def events(self, name=None):
        dist.barrier()
        return read_events(self.folder, name)

    def warnings(self):
        return [e for e in self.events() if e["level"] != "info" and e["event"] != "nonfinite"]


def train(setup, samples, watch=None):
    way = under_fsdp1 if setup.stage is None else under_deepspeed
    way = through_trainer if "trainer" in setup else way
    way = through_accelerate if "accelerate" in setup else way
    way = through_lightning if "lightning" in setup else way
    return way(setup, samples, watch or Watch())


@functools.cache
def unwatched(words, without_bad_step=False):
    setup = Setup(words)
    return train(setup, setup.samples(without_bad_step=without_bad_step))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


# The checks


def assert_named(setup, finding, fault):
    found = SimpleNamespace(**finding)
    assert (found.step, found.rank, found.phase) == (BAD_STEP, setup.world - 1, fault), finding
    assert (found.forward_op or found.op) == {"forward": "aten.log"}.get(fault, found.forward_op)
    assert found.op and found.samples == [setup.bad_sample], finding
    assert Path(found.source.rpartition(":")[0]).name == "engine_runs.py", finding
    gradients = [each[11:] for each in found.damage if each.startswith("param_grad:")]
    assert set(gradients) <= set(TRAINED), finding


def skips(setup, mode="replay", fault="forward", given=True, decide="now"):
    watch = Watch(given, {"decide": decide}, nan_check={"mode": mode, "action": "skip"})
    weights = train(setup, setup.samples(fault), watch)
    [finding] = watch.events("nonfinite")
    assert_named(setup, finding, fault)
    skipped = [e["skipped"] for e in watch.events("step")]
    assert skipped == [step == BAD_STEP for step in range(STEPS)] * setup.world
    assert watch.warnings() == []
    if decide == "now":  # A late skip cannot give the dropout masks back.
        assert_same(weights, unwatched(setup.name, without_bad_step=True))


def raises(setup, mode="replay", fault="forward"):
    with pytest.raises(opwatch.NonFiniteError) as raised:
        train(setup, setup.samples(fault), Watch(nan_check={"mode": mode}))
    assert_named(setup, raised.value.finding.to_dict(), fault)


def warns(setup, mode="replay", fault="forward"):
    """The rerun leaves the engine as it was, so the run goes as it would unwatched."""
    watch = Watch(nan_check={"mode": mode, "action": "warn"})
    weights = train(setup, setup.samples(fault), watch)
    assert_named(setup, min(watch.events("nonfinite"), key=lambda e: e["step"]), fault)
    expected = train(setup, setup.samples(fault))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0, equal_nan=True)


class Reruns:
    """Runs each step again, and keeps the squared norm of each gradient from both runs."""

    seen: ClassVar = []

    def __init__(self, config, context):
        self.context = context
        context.want_inputs(True)

    @opwatch.hookimpl
    def before_update(self, step):
        named, norms = self.context.named_parameters(), step.gradient_norms()
        names = {id(p): name for name, p in named.items()}
        held = [names[id(p)] for group in step.optimizer.param_groups for p in group["params"]]
        assert sorted(named) == sorted(NAMES) and sorted(held) == sorted(TRAINED)
        for clip in step.clips:
            assert sorted(names[id(p)] for p in clip.parameters) == sorted(NAMES)
        first = dict(zip((names[id(p)] for p in norms.parameters), norms.wait(), strict=True))
        with step.rerun() as rerun:
            again = {
                n: float(p.grad.float().norm()) for n, p in named.items() if p.grad is not None
            }
        assert rerun.complete and rerun.error is None
        self.seen.append((first, again))


def observes(setup, mode="replay"):
    """Plugins that only watch change no bit, and see shards under the model's own names."""
    Reruns.seen.clear()
    watch = Watch(
        nan_check={"mode": mode},
        tensor_stats={"select": ["param:*", "param_grad:*", "module:*"], "every_steps": 1},
        dump={"fields": {"x": "batch:x"}, "params": ["*"]},
        reruns={"use": Reruns},
    )
    weights = train(setup, setup.samples(), watch)
    assert_same(weights, unwatched(setup.name))
    assert watch.warnings() == [] and watch.events("nonfinite") == []

    assert len(Reruns.seen) == STEPS
    for first, again in Reruns.seen:
        assert sorted(first) == sorted(again) == sorted(TRAINED)
        if setup.stage is not None:  # FSDP's loop has clipped by now
            assert again == pytest.approx(first, rel=0.05 if setup.precision else 1e-4, abs=1e-6)

    records = [e for e in watch.events("tensor_stats") if e["step"] == STEPS - 1]
    copies = setup.world if setup.stage == 0 or "whole" in setup else 1
    for name in TRAINED:
        own = [e for e in records if e["name"] == f"param:{name}"]
        assert [e["shape"] for e in own] == [list(weights[name].shape)] * setup.world
        assert sum(e["numel"] for e in own) == weights[name].numel() * copies
    step = [e for e in watch.events("step") if e["step"] == STEPS - 1]
    norm, precision = step[0]["grad_norm"], 0.05 if setup.precision else 1e-4
    squares = [(e["l2"] or 0) ** 2 for e in records if e["kind"] == "param_grad"]
    seen = norm if setup.stage is not None else min(norm, LIMIT)
    assert (sum(squares) / copies) ** 0.5 == pytest.approx(seen, rel=precision)
    assert {(e["lr"], e["grad_norm"]) for e in step} == {(0.01, norm)}

    dumped = rows(watch.folder / "dump" / "_params")
    last = {row["name"]: row for row in dumped if row["step"] == STEPS - 1}
    assert sorted(last) == sorted(NAMES)
    for name in TRAINED:
        values = torch.tensor(last[name]["values"]).view(last[name]["shape"])
        is_master = setup.stage == 0 and setup.precision
        torch.testing.assert_close(values, weights[name], rtol=0.01 if is_master else 0, atol=0)
    ids = sorted(int(row["id"]) for row in rows(watch.folder / "dump"))
    assert ids == list(range(len(setup.samples())))


def is_quiet_by_default(setup, steps=12):
    """Its sizes and its frozen, tied and empty shards set off no check, and no bit changes."""
    watch = Watch(False, {"decide": DEFAULT["decide"]}, **DEFAULT["plugins"])
    weights = train(setup, setup.samples(steps=steps), watch)
    assert_same(weights, train(setup, setup.samples(steps=steps)))
    assert watch.warnings() == [] and watch.events("problem") == []
    assert watch.events("plugin_disabled") == []


def proves_a_spike(setup, action="skip", steps=34):
    """A label is far off. The rerun's norm is the step's, and is small without that sample."""
    each_step, samples = setup.batches * setup.world * SIZE, setup.samples(steps=steps)
    bad = (steps - 1) * each_step - 2
    samples[bad]["labels"] = torch.tensor(300.0)
    watch = Watch(spike_check={"action": action})
    weights = train(setup, samples, watch)
    [found] = watch.events("problem")
    assert (found["kind"], found["step"], found["samples"]) == ("bad_sample", steps - 2, [bad])
    assert (found["rank"], found["action"]) == (setup.world - 1, action)
    evidence = found["evidence"]
    assert evidence["rerun_grad_norm"] == pytest.approx(evidence["grad_norm"], rel=0.02)
    assert evidence["grad_norm_without"] < evidence["grad_norm"] / 20
    if action == "skip":
        del samples[-2 * each_step : -each_step]
    assert_same(weights, train(setup, samples))


def fine_tunes_and_resumes(setup, reentrant=False):
    """Llama with checkpointed layers and an evaluation. The loss function fails on one token."""
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    class Llama(LlamaForCausalLM):
        def forward(self, input_ids, labels, **more):
            output = super().forward(input_ids=input_ids, labels=labels, **more)
            output.loss = output.loss + 0 * (input_ids.float() - 0.5).log().mean()
            return output

    def build():
        set_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 9, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=31, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
        return Llama._from_config(config)  # Under ZeRO 3 it is sharded as it is built.

    tokens = torch.randint(1, 31, (len(setup.samples()), 6), generator=torch.manual_seed(0))
    tokens[setup.bad_sample, 2] = 0
    samples = [{"id": n, "input_ids": row, "labels": row} for n, row in enumerate(tokens)]
    options = {"gradient_checkpointing": True, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options |= {"save_strategy": "steps", "save_steps": 2, "eval_on_start": True}
    losses, skipping = [], {"nan_check": {"mode": "replay", "action": "skip"}}
    for checkpoint in None, "out/checkpoint-2":
        with accelerate_on_any_device(setup):
            watch = Watch(**DEFAULT["plugins"] | skipping)
            trainer = trainer_for(setup, samples, watch.callbacks(), build, **options)
            trainer.train(checkpoint)
        [finding] = watch.events("nonfinite")
        assert (finding["op"], finding["step"]) == ("aten.log", BAD_STEP)
        assert (finding["rank"], finding["samples"]) == (setup.world - 1, [setup.bad_sample])
        assert watch.warnings() == []
        losses.append([e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e][-1])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and losses[0] < 4


def goes_on_after_raising(setup):
    """A loop that catches the error loses the step, and the engine counts its batches right."""
    import deepspeed

    model = Model()
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=setup.optimizer(model), config=setup.deepspeed_config()
    )
    raised = []
    with Watch(given=False, nan_check={"mode": "every_op"})(None, None):
        for number, batch in enumerate(setup.loader(setup.samples("forward"))):
            engine.backward(engine(batch["x"], batch["labels"])["loss"])
            try:
                engine.step()
            except opwatch.NonFiniteError:
                raised.append(number)
    assert raised == [(BAD_STEP + 1) * setup.batches - 1]
    assert (engine.global_steps, engine.skipped_steps) == (STEPS, 1)
    assert all(each.isfinite().all() for each in weights_of(engine).values())


def finds_its_scale(setup, mode="replay"):
    """The overflows of a loss scale that starts too high are no fault, and the scale falls."""
    setup.first_scale = 18
    watch = Watch(nan_check={"mode": mode})
    weights = train(setup, setup.samples(steps=6), watch)
    assert_same(weights, train(setup, setup.samples(steps=6)))
    skipped = [e["skipped"] for e in watch.events("step")]
    assert skipped[0] and not skipped[-1]
    assert watch.warnings() == [] and watch.events("nonfinite") == []


def saves_the_guilty_call(setup):
    """Its weight is gathered for the op alone, and is freed at once."""
    samples = setup.samples()
    samples[setup.bad_sample]["x"][2:] = 3.4e38
    halves = mock.patch.object(nn.init, "kaiming_uniform_", lambda w, a: nn.init.constant_(w, 0.5))
    with halves, pytest.raises(opwatch.NonFiniteError) as raised:
        train(setup, samples, Watch(nan_check={"mode": "replay"}))
    finding = raised.value.finding
    assert finding.module == "stem" and finding.samples == [setup.bad_sample]
    dist.barrier()
    assert not opwatch.load_bundle(finding.bundle).rerun().isfinite().all()


def balances(setup):
    """The last rank's shard is a batch short."""
    samples = setup.samples()[:-SIZE]
    watch = Watch(balance={}, nan_check={"mode": "replay"}, dump={"fields": {"x": "batch:x"}})
    train(setup, samples, watch)
    assert len(watch.events("step")) == STEPS * setup.world
    assert sorted(int(row["id"]) for row in rows(watch.folder / "dump")) == [*range(len(samples))]


def refuses_fake_quant(setup):
    name = "FSDP1" if setup.stage is None else "DeepSpeed"
    with pytest.raises(opwatch.ConfigError, match=f"fake_quant does not support {name}"):
        train(setup, setup.samples(), Watch(False, fake_quant={"rules": [{"select": "param:*"}]}))


def refuses_a_pipeline(setup):
    import deepspeed

    layers = [nn.Linear(5, 5) for _ in range(setup.world)]
    model = deepspeed.PipelineModule(layers, num_stages=1, loss_fn=nn.MSELoss())
    config, optimizer = (
        {"train_micro_batch_size_per_gpu": SIZE},
        torch.optim.SGD(model.parameters()),
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    batches = itertools.repeat((torch.ones(SIZE, 5), torch.ones(SIZE, 5)))
    refused = pytest.raises(opwatch.OpwatchError, match="DeepSpeed's pipeline parallelism")
    with refused, Watch(given=False, nan_check={})(None, None):
        engine.train_batch(batches)


# Running them


def start_deepspeed(backend="gloo"):
    """On the CPU it would otherwise build an op in C++ for its collectives."""
    on_cpu = backend == "gloo"
    os.environ["DS_ACCELERATOR"] = "cpu" if on_cpu else "cuda"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if on_cpu:  # PyTorch has the few float16 ops that this model needs.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=timedelta(seconds=100))


def run_checks(rank, world, folder, checks, backend):
    """`checks` are a function's name, a setup and its options. Returns each one's failure, if any.

    Ranks that have parted ways cannot go on, so a failure on some of them ends the job.
    """
    os.chdir(folder)
    os.environ["LOCAL_WORLD_SIZE"] = str(world)
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    start_deepspeed(backend)
    failures = []
    for name, words, options in checks:
        gc.freeze()  # Otherwise each search for engines and models walks a million imports.
        began = time.process_time()
        try:
            globals()[name](Setup(words), **options)
            failures.append(None)
        except Exception:
            failures.append(traceback.format_exc())
            Path(f"failure-{len(failures)}-{rank}").write_text(f"{name} {words}: {failures[-1]}")
        print(f"{name} {words} {options}: {time.process_time() - began:.1f} s", flush=True)
        dist.barrier()
    return failures
