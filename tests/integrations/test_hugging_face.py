"""OpwatchCallback under Hugging Face's Trainer. A step holds two batches of two samples."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

import opwatch
from helpers.checking import MODES, same_state
from helpers.support import read_events
from helpers.trainer_runs import (
    DUMPED,
    ODD_STATES,
    QUANTIZED,
    Net,
    Samples,
    board,
    check_odd_states,
    config,
    dumped,
    is_detached,
    observers,
    steps,
    warnings,
)
from opwatch.integrations.transformers import OpwatchCallback


def trainer_of(*callbacks, data=None, model=None, held_out=None, collator=None, **options):
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "learning_rate": 0.01,
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return Trainer(
        model or Net(),
        transformers.TrainingArguments(**defaults | options),
        collator,
        train_dataset=Samples() if data is None else data,
        eval_dataset=held_out,
        callbacks=list(callbacks),
    )


def trained(*callbacks, resume=None, **options):
    trainer = trainer_of(*callbacks, **options)
    trainer.train(resume)
    return trainer


class Logs(TrainerCallback):
    def __init__(self):
        self.seen = {}

    def on_log(self, args, state, control, logs, **kwargs):
        for key, value in logs.items():
            self.seen.setdefault(key, {})[state.global_step] = value


def test_steps_ids_and_evaluation_follow_the_trainer_and_change_nothing():
    options = {"data": Samples(10), "num_train_epochs": 2, "held_out": Samples(3)}
    options |= {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    callback = OpwatchCallback(config(dump=DUMPED, nan_check={}, tensor_stats={}))
    watched, plain = trained(callback, **options), trained(**options)
    assert steps() == list(range(watched.state.global_step))
    assert dumped() == dict(enumerate([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2))
    assert dumped(training=False) == {0: [0, 1, 2], 4: [0, 1, 2], 6: [0, 1, 2]}
    assert not warnings()
    assert same_state([watched.model], [plain.model])
    assert list(map(list, watched.state.log_history)) == list(map(list, plain.state.log_history))
    assert is_detached()


def test_evaluation_moves_no_observer_and_needs_no_ids():
    class Preview(TrainerCallback):
        @torch.no_grad()
        def on_step_end(self, *args, model, **kwargs):
            model(torch.full((1, 4), 30.0), torch.zeros(1))  # in training mode

    alone = OpwatchCallback(config("alone", fake_quant=QUANTIZED))
    evaluated = OpwatchCallback(config(fake_quant=QUANTIZED, dump=DUMPED))
    trained(alone, model=Net(0))
    held_out = Samples(40, without=["id"])
    options = {"held_out": held_out, "eval_strategy": "steps", "eval_steps": 2}
    trained(evaluated, Preview(), model=Net(0), **options)
    assert observers(evaluated.monitor) == observers(alone.monitor)


def test_a_resume_in_mid_epoch_is_bit_identical_and_says_when_it_cannot_be():
    def run(name, resume=None, **options):
        callback = OpwatchCallback(config(name, fake_quant=QUANTIZED, dump=DUMPED))
        options |= {"num_train_epochs": 2, "train_sampling_strategy": "random"}
        return trained(callback, resume=resume, **options).model, callback.monitor

    expected, whole = run("whole", save_strategy="steps", save_steps=2)
    shutil.rmtree("out/checkpoint-8")
    for name, checkpoint, first in ("named", "out/checkpoint-2", 2), ("latest", True, 6):
        resumed, rest = run(name, checkpoint)
        assert steps(name) == list(range(first, 8))
        assert dumped(name) == {n: ids for n, ids in dumped("whole").items() if n >= first}
        assert same_state([resumed], [expected])
        assert observers(rest) == observers(whole)
        assert not warnings(name)

    file = Path("out/checkpoint-6/opwatch-000.pt")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(opwatch.OpwatchError, match=f"cannot read {file}.*delete the file"):
        run("damaged", True)
    assert is_detached()
    file.unlink()
    resumed, _ = run("without", True)
    [warning] = read_events("without", "state_missing")
    assert "out/checkpoint-6 has no state of fake_quant" in warning["message"]
    assert steps("without") == [6, 7]
    assert not torch.equal(resumed.head.weight, expected.head.weight)


def test_the_best_model_comes_with_its_own_observers():
    callback = OpwatchCallback(config(fake_quant=QUANTIZED))
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "epoch"}
    trainer = trainer_of(callback, held_out=Samples(2), greater_is_better=False, **options)
    trainer.compute_metrics = lambda _: {"epoch": trainer.state.epoch}
    trainer.model.register_forward_hook(lambda _, __, out: out | {"logits": torch.zeros(2)})
    trainer.train()
    first, last = (torch.load(f"out/checkpoint-{n}/opwatch-000.pt") for n in (1, 4))
    states = [each["plugins"]["fake_quant"]["states"].tolist() for each in (first, last)]
    assert observers(callback.monitor) == states[0] != states[1]


def test_findings_and_statistics_reach_tensorboard_but_not_the_console(monkeypatch, capsys):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "board")
    stats = {"select": ["param:head.weight"]}
    settings = config(nan_check={"action": "skip"}, tensor_stats=stats, fake_quant=QUANTIZED)
    data = Samples(20, bad=[9])
    trained(OpwatchCallback(settings), data=data, report_to="tensorboard", logging_steps=2)
    shown = board("board")
    assert shown["train/opwatch/nonfinite"] == {3: 1}
    assert "doc-9" in shown["train/opwatch/nonfinite/message"][3]
    for event, tag, field in (
        ("tensor_stats", "tensor_stats/param/head.weight/l2", "l2"),
        ("quant_stats", "fake_quant/input/head/snr_db", "snr_db"),
    ):
        logged = {e["step"] + 1: e[field] for e in read_events("run", event)}
        assert shown[f"train/opwatch/{tag}"] == pytest.approx({n: logged[n] for n in (2, 4, 5)})
    assert list(shown["train/loss"]) == [2, 4]
    assert "opwatch/" not in capsys.readouterr().out


def test_the_statistics_of_any_plugin_reach_the_loggers():
    callback, logs = OpwatchCallback(config(nan_check={})), Logs()

    class Speak(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            log = callback.monitor.plugin("nan_check")._context.log
            log.info("op_stats", name="op:aten.mm#0", share=0.5, worst=-math.inf, count=3)
            log.info("other", name="quiet", share=0.5)

    trained(callback, Speak(), logs, max_steps=1)
    assert {key: value for key, value in logs.seen.items() if "opwatch" in key} == {
        "opwatch/nan_check/op/aten.mm/0/share": {1: 0.5},
        "opwatch/nan_check/op/aten.mm/0/worst": {1: -math.inf},
    }


def test_statistics_in_parquet_reach_the_loggers_like_events():
    def logged(format):
        stats = {"select": ["module:head", "param:*"], "every_steps": 3, "evaluation": True}
        settings = config(format, tensor_stats=stats | {"format": format})
        options = {"held_out": Samples(2), "eval_strategy": "steps", "eval_steps": 3}
        trained(OpwatchCallback(settings), logs := Logs(), logging_steps=1, **options)
        assert not warnings(format)
        return {key: value for key, value in logs.seen.items() if "opwatch" in key}

    shown = logged("parquet")
    assert shown == logged("events")
    assert list(shown["opwatch/tensor_stats/module/head/call_1/std"]) == [1, 4]
    assert not read_events("parquet", "tensor_stats")


def test_a_bad_record_for_the_loggers_is_its_plugins_failure():
    class Nameless:
        def __init__(self, config, context): ...

        @opwatch.hookimpl
        def stats_for_loggers(self):
            yield {"step": 0, "name": "kept", "share": torch.tensor(0.5)}
            yield {"step": 0, "share": 0.5}

    with pytest.raises(opwatch.PluginError, match=r"'mine' failed in stats_for_loggers.*`name`"):
        trained(OpwatchCallback(config(mine={"use": Nameless})), max_steps=2, logging_steps=1)
    assert is_detached()
    optional = {"use": Nameless, "on_error": "disable"}
    trained(OpwatchCallback(config(mine=optional)), logs := Logs(), max_steps=2, logging_steps=1)
    assert logs.seen["opwatch/mine/kept/share"] == {1: 0.5}
    assert list(logs.seen["opwatch/plugin_disabled"].values()) == [1]


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_step_is_skipped(mode):
    settings = config(nan_check={"mode": mode, "action": "skip"}) | {"sample_content": "text"}
    trainer = trained(OpwatchCallback(settings), data=Samples(bad=[11]))
    [found] = read_events("run", "nonfinite")
    assert (found["step"], found["op"], found["module"]) == (2, "aten.log", "squash")
    assert (found["samples"], found["contents"]) == (["doc-11"], ["é 11"])
    assert [e["skipped"] for e in read_events("run", "step")] == [False, False, True, False]
    twin = trained(data=[s for n, s in enumerate(Samples()) if n // 4 != 2])
    assert same_state([trainer.model], [twin.model])


@pytest.mark.parametrize("mode", MODES)
def test_a_finding_detaches_the_monitor_and_the_trainer_can_train_again(mode):
    data = Samples(bad=[15])
    trainer = trainer_of(
        OpwatchCallback(config(nan_check={"mode": mode})), logs := Logs(), data=data
    )
    with pytest.raises(opwatch.NonFiniteError) as raised:
        trainer.train()
    assert (raised.value.finding.op, raised.value.finding.samples) == ("aten.log", ["doc-15"])
    assert is_detached()
    assert logs.seen["opwatch/nonfinite"] == {4: 1}
    data.bad = ()
    trainer.model.zero_grad()
    trainer.train()
    assert (steps(attempt=0), steps(attempt=1)) == ([0, 1, 2], [0, 1, 2, 3])
    assert [e["error"] is None for e in read_events("run", "end")] == [False, True]


def test_an_interrupt_detaches_the_monitor():
    class Interrupt(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(OpwatchCallback(config(nan_check={})), Interrupt())
    assert is_detached()
    assert read_events("run", "end")[0]["error"].startswith("KeyboardInterrupt")


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Samples(8))


def stacked(samples):
    """Like a tokenizer's padding, it fails on a column of text."""
    return {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}


@pytest.mark.parametrize(
    "options",
    [
        {"collator": lambda samples: transformers.BatchEncoding(stacked(samples))},
        {"remove_unused_columns": False},
        {"data": Streamed(), "collator": stacked},
        {"dataloader_num_workers": 1, "collator": stacked},
    ],
)
def test_ids_outlive_the_column_filter_and_the_collator(options):
    trainer = trained(OpwatchCallback(config(dump=DUMPED)), max_steps=2, **options)
    assert dumped() == {0: [0, 1, 2, 3], 1: [4, 5, 6, 7]}
    assert set(next(iter(trainer.get_train_dataloader()))) == {"x", "labels"}


def test_a_nested_id_is_found():
    data = [sample | {"meta": {"id": sample["id"]}} for sample in Samples(4)]
    trained(OpwatchCallback(config(dump=DUMPED) | {"sample_id": "meta.id"}), data=data)
    assert dumped() == {0: [0, 1, 2, 3]}


def test_a_missing_id_says_how_to_keep_it():
    with pytest.raises(opwatch.ConfigError, match=r"sample_id is 'id'.*'x'.*Give each sample"):
        trained(OpwatchCallback(config(nan_check={})), data=Samples(without=["id"]))
    assert is_detached()


def test_ids_of_packed_samples_are_not_dispatched():
    def packed(samples):
        return {key: value[None] for key, value in stacked(samples).items()}

    trained(OpwatchCallback(config(nan_check={})), data=Streamed(), collator=packed, max_steps=2)
    [warning] = read_events("run", "selector_unmatched")
    assert "packs the samples" in warning["message"] and "dispatch_batches" in warning["message"]


def test_a_language_model_with_a_callback_that_is_added_later_and_removed():
    shape = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    model.transformer.wte.register_forward_hook(lambda _, a, out: out / (a[0] != 7)[..., None])
    data = [{"id": n, "input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(8)]
    trainer, settings = trainer_of(model=model, data=data), config(nan_check={"action": "skip"})
    trainer.add_callback(OpwatchCallback(settings))
    with pytest.raises(opwatch.ConfigError, match=r"OpwatchCallback\(config, trainer\)"):
        trainer.train()
    trainer.remove_callback(OpwatchCallback)
    trainer.add_callback(OpwatchCallback(settings, trainer))
    trainer.train()
    trainer.remove_callback(OpwatchCallback)
    trainer.train()
    [found] = read_events("run", "nonfinite")
    assert (found["step"], found["samples"], found["module"]) == (1, [7], "transformer.wte")


def test_balance_is_refused_for_a_loader_with_a_length():
    with pytest.raises(opwatch.ConfigError, match="counts on the length of its loader"):
        trained(OpwatchCallback(config(balance={})))


def test_under_opwatch_run_it_says_to_choose_one(opwatch_run):
    Path("watch.yaml").write_text("plugins: {nan_check: {}}")
    Path("train.py").write_text(
        f"import runpy\ntests = runpy.run_path({__file__!r})\n"
        "tests['trained'](tests['OpwatchCallback']('watch.yaml'))"
    )
    status, _, stderr = opwatch_run("train.py")
    assert status == 2
    assert "with python instead of `opwatch run`" in " ".join(stderr.split())
    assert len(list(Path("runs").iterdir())) == 1


def test_no_plugins_state_makes_the_checkpoint_unreadable():
    trained(OpwatchCallback(config(**ODD_STATES)), save_strategy="steps", max_steps=1)
    trained(callback := OpwatchCallback(config(**ODD_STATES)), resume=True, max_steps=2)
    check_odd_states(callback.monitor)


def test_under_opwatch_run_the_plugin_loggers_feeds_the_trainers(opwatch_run, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "board")
    Path("watch.yaml").write_text("{run_dir: run, plugins: {loggers: , tensor_stats: }}")
    Path("train.py").write_text(
        f"import runpy\ntests = runpy.run_path({__file__!r})\n"
        "tests['trained'](report_to='tensorboard', logging_steps=2, max_steps=3)"
    )
    assert opwatch_run("train.py")[0] == 0
    shown = board("board")
    losses = {each["step"] + 1: each["loss"] for each in read_events("run", "step")}
    assert shown["train/opwatch/loss"] == pytest.approx(losses)
    assert list(shown["train/opwatch/tensor_stats/param/head.weight/l2"]) == [2, 3]
