"""OpwatchCallback under Hugging Face's Trainer. A step holds two batches of two samples."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

import opwatch
from checking import MODES, same_state
from commands import cli  # noqa: F401
from opwatch.integrations.transformers import OpwatchCallback
from support import read_events
from trainer_runs import (
    DUMPED,
    QUANTIZED,
    Net,
    Samples,
    board,
    config,
    dumped,
    is_detached,
    observers,
    steps,
    warnings,
)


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
    alone = OpwatchCallback(config("alone", fake_quant=QUANTIZED))
    evaluated = OpwatchCallback(config(fake_quant=QUANTIZED, dump=DUMPED))
    trained(alone, model=Net(0))
    held_out = Samples(40, without=["id"])
    trained(evaluated, model=Net(0), held_out=held_out, eval_strategy="steps", eval_steps=2)
    assert observers(evaluated.monitor) == observers(alone.monitor)


@pytest.mark.parametrize("resume", ["out/checkpoint-2", "out/checkpoint-4", True])
def test_a_resume_is_bit_identical(resume):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "train_sampling_strategy": "random"}
    whole = OpwatchCallback(config("whole", fake_quant=QUANTIZED, dump=DUMPED))
    expected = trained(whole, save_steps=2, **options)
    for late in ("out/checkpoint-8", "out/checkpoint-6")[: 1 + (resume is not True)]:
        Path(late).rename(Path(late).name)
    first = 6 if resume is True else int(resume[-1])
    rest = OpwatchCallback(config(fake_quant=QUANTIZED, dump=DUMPED))
    resumed = trained(rest, resume=resume, save_steps=2, **options)
    assert steps() == list(range(first, 8))
    assert dumped() == {step: ids for step, ids in dumped("whole").items() if step >= first}
    assert same_state([resumed.model], [expected.model])
    assert observers(rest.monitor) == observers(whole.monitor)
    assert not warnings()


def test_a_checkpoint_without_state_warns_and_a_damaged_one_is_named():
    options = {"save_strategy": "steps", "save_steps": 2}
    expected = trained(OpwatchCallback(config("whole", fake_quant=QUANTIZED)), **options)
    file = Path("out/checkpoint-2/opwatch-000.pt")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(opwatch.OpwatchError, match=f"cannot read {file}.*delete the file"):
        trained(OpwatchCallback(config("damaged", fake_quant=QUANTIZED)), resume=str(file.parent))
    assert is_detached()
    file.unlink()
    resumed = trained(OpwatchCallback(config(fake_quant=QUANTIZED)), resume=str(file.parent))
    [warning] = read_events("run", "state_missing")
    assert "out/checkpoint-2 has no state of fake_quant" in warning["message"]
    assert steps() == [2, 3]
    assert not torch.equal(resumed.model.head.weight, expected.model.head.weight)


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


def test_statistics_in_parquet_say_that_they_stay_there():
    trained(OpwatchCallback(config(tensor_stats={"format": "parquet"})), logs := Logs())
    assert "format: events" in logs.seen["opwatch/stats_not_relayed/message"][1]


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
        {"collator": stacked},
        {"collator": lambda samples: transformers.BatchEncoding(stacked(samples))},
        {"remove_unused_columns": False},
        {"data": Streamed(), "collator": stacked},
        {"dataloader_num_workers": 1},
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

    with pytest.raises(opwatch.OpwatchError, match=r"packs the samples.*dispatch_batches"):
        trained(
            OpwatchCallback(config(nan_check={})), data=Streamed(), collator=packed, max_steps=1
        )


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


def test_balance_is_refused():
    with pytest.raises(opwatch.ConfigError, match="balance changes the batches"):
        trained(OpwatchCallback(config(balance={})))


def test_under_opwatch_run_it_says_to_choose_one(cli):  # noqa: F811
    Path("watch.yaml").write_text("plugins: {nan_check: {}}")
    Path("train.py").write_text(
        f"import runpy\ntests = runpy.run_path({__file__!r})\n"
        "tests['trained'](tests['OpwatchCallback']('watch.yaml'))"
    )
    status, _, stderr = cli("run", "-c", "watch.yaml", "train.py")
    assert status == 2
    assert "with python instead of `opwatch run`" in " ".join(stderr.split())
    assert len(list(Path("runs").iterdir())) == 1
