"""OpwatchCallback under Lightning. A step holds two batches of two samples."""

import pickle
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

import opwatch
from helpers.checking import MODES, same_state
from helpers.probes import line_of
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
from opwatch.integrations.lightning import OpwatchCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Steps:
    """It has no `forward`: the step joins the layers and computes the loss."""

    def __init__(self, dropout=0.2):
        super().__init__()
        for name, layer in Net(dropout).named_children():
            self.add_module(name, layer)

    def loss(self, batch):
        hidden = self.dropout(self.body(40 * self.squash(batch["x"])))
        return (self.head(hidden)[:, 0] - batch["labels"].sqrt()).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), batch_size=2)
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(batch), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Module(Steps, lightning.LightningModule):
    pass


def trainer_of(*callbacks, package=lightning, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 1.0,
        "logger": False,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def fitted(*callbacks, module=None, data=None, held_out=None, resume=None, **options):
    trainer = trainer_of(*callbacks, **options)
    loaders = DataLoader(data or Samples(), 2), held_out and DataLoader(held_out, 2)
    trainer.fit(module or Module(), *loaders, ckpt_path=resume)
    return trainer


def test_steps_ids_and_validation_follow_the_trainer_and_change_nothing():
    options = {"data": Samples(10), "max_epochs": 2, "held_out": Samples(3)}
    options["val_check_interval"] = 3  # in the middle of a step
    callback = OpwatchCallback(config(dump=DUMPED, nan_check={}, tensor_stats={}))
    watched, plain = fitted(callback, **options), fitted(**options)
    assert steps() == list(range(watched.global_step))
    assert dumped() == dict(enumerate([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2))
    assert dumped(training=False) == {1: [0, 1, 2], 4: [0, 1, 2]}
    assert not warnings()
    assert same_state([watched.model], [plain.model])
    assert is_detached()
    assert vars(watched.strategy).keys() == vars(plain.strategy).keys()
    assert pickle.loads(pickle.dumps(callback)).monitor is None


class Resumable(DataLoader):
    """Lightning goes on in mid-epoch only with a loader that has a state."""

    def __init__(self):
        super().__init__(Samples(), 2)
        self.done = 0

    def __iter__(self):
        for batch in list(super().__iter__())[self.done :]:
            self.done = (self.done + 1) % len(self)
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def run_from(checkpoint, *callbacks, **options):
    trainer = trainer_of(*callbacks, max_epochs=2, **options)
    trainer.fit(Module(dropout=0), Resumable(), ckpt_path=checkpoint, weights_only=True)
    return trainer


def every_step():
    return ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)


def test_a_resume_in_mid_epoch_is_bit_identical():
    whole = OpwatchCallback(config("whole", fake_quant=QUANTIZED, dump=DUMPED))
    expected = run_from(None, whole, every_step())
    rest = OpwatchCallback(config(fake_quant=QUANTIZED, dump=DUMPED))
    resumed = run_from("step=2.ckpt", rest)
    assert steps() == list(range(2, 8))
    assert dumped() == {step: ids for step, ids in dumped("whole").items() if step >= 2}
    assert same_state([resumed.model], [expected.model])
    assert observers(rest.monitor) == observers(whole.monitor)
    assert not warnings()


def test_a_checkpoint_without_state_warns():
    run_from(None, every_step(), max_steps=2)
    run_from("step=2.ckpt", OpwatchCallback(config(fake_quant=QUANTIZED)), max_steps=4)
    [warning] = read_events("run", "state_missing")
    assert "step=2.ckpt has no state of fake_quant" in warning["message"]
    assert steps() == [2, 3]


def test_a_second_fit_and_a_checkpoint_after_the_first_go_on_with_the_state():
    whole, parts = (OpwatchCallback(config(name, fake_quant=QUANTIZED)) for name in ("a", "run"))
    fitted(whole, module=Module(0), max_epochs=2, held_out=Samples(40, without=["id"]))
    trainer = fitted(parts, module=Module(0))
    trainer.save_checkpoint("after.ckpt")
    [saved] = torch.load("after.ckpt")["callbacks"]["opwatch"]["ranks"]
    assert saved["plugins"]["fake_quant"]["states"].tolist() == observers(parts.monitor)
    trainer.fit_loop.max_epochs = 2
    trainer.lightning_module.configure_optimizers = lambda kept=trainer.optimizers: kept
    trainer.fit(trainer.lightning_module, DataLoader(Samples(), 2))
    assert (steps(attempt=0), steps(attempt=1)) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert observers(parts.monitor) == observers(whole.monitor)


def test_findings_and_statistics_reach_the_loggers():
    stats = {"select": ["param:head.weight"]}
    settings = config(nan_check={"action": "skip"}, tensor_stats=stats, fake_quant=QUANTIZED)
    settings["plugins"]["filed"] = stats | {"use": "tensor_stats", "format": "parquet"}
    loggers = [TensorBoardLogger("board"), CSVLogger("csv")]
    fitted(OpwatchCallback(settings), data=Samples(20, [9]), logger=loggers, log_every_n_steps=2)
    shown = board(loggers[0].log_dir)
    assert shown["opwatch/nonfinite"] == {2: 1}
    assert "doc-9" in shown["opwatch/nonfinite/message"][2]
    for event, tag, field in (
        ("tensor_stats", "opwatch/tensor_stats/param/head.weight/l2", "l2"),
        ("tensor_stats", "opwatch/filed/param/head.weight/l2", "l2"),
        ("quant_stats", "opwatch/fake_quant/input/head/snr_db", "snr_db"),
    ):
        logged = {e["step"]: e[field] for e in read_events("run", event)}
        assert shown[tag] == pytest.approx({n: logged[n] for n in (1, 3, 4)})
        assert tag in Path(loggers[1].log_dir, "metrics.csv").read_text()
    assert list(shown["loss"]) == [1, 3]


@pytest.mark.parametrize(("mode", "precision"), [("every_op", 32), ("replay", "bf16-mixed")])
def test_a_step_with_a_bad_loss_is_skipped_and_logged_once(mode, precision):
    data = list(Samples())
    data[11]["labels"] = torch.tensor(-1.0)
    callback = OpwatchCallback(config(nan_check={"mode": mode, "action": "skip"}))
    trainer = fitted(callback, data=data, precision=precision)
    [found] = read_events("run", "nonfinite")
    assert (found["step"], found["op"], found["samples"]) == (2, "aten.sqrt", ["doc-11"])
    assert found["source"] == line_of(Steps.loss, "sqrt")
    assert [e["skipped"] for e in read_events("run", "step")] == [False, False, True, False]
    assert trainer.callback_metrics["batches"] == 8
    twin = fitted(data=data[:8] + data[12:], precision=precision)
    assert same_state([trainer.model], [twin.model])


@pytest.mark.parametrize("mode", MODES)
def test_a_finding_detaches_the_monitor_and_the_callback_works_again(mode):
    callback, logger = OpwatchCallback(config(nan_check={"mode": mode})), TensorBoardLogger("board")
    with pytest.raises(opwatch.NonFiniteError) as raised:
        fitted(callback, data=Samples(bad=[15]), logger=logger)
    found = raised.value.finding
    assert (found.op, found.module, found.samples) == ("aten.log", "squash", ["doc-15"])
    assert is_detached()
    assert board(logger.log_dir)["opwatch/nonfinite"] == {3: 1}
    fitted(callback)
    assert (steps(attempt=0), steps(attempt=1)) == ([0, 1, 2], [0, 1, 2, 3])


def test_a_preview_between_batches_moves_no_observer():
    class Preview(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.head(torch.full((1, 8), 30.0))

    alone, shown = (OpwatchCallback(config(name, fake_quant=QUANTIZED)) for name in ("a", "run"))
    fitted(alone, module=Module(0), max_epochs=2)
    fitted(Preview(), shown, module=Module(0), max_epochs=2)
    assert observers(shown.monitor) == observers(alone.monitor)
    assert steps() == list(range(8))


def test_steps_follow_global_step_with_two_optimizers():
    class Manual(Module):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.body, self.head)]

        def training_step(self, batch, batch_idx):
            seen.append(self.global_step)
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    seen, options = [], {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    fitted(OpwatchCallback(config(dump=DUMPED)), module=Manual(), data=Samples(8), **options)
    assert steps() == seen == [0, 1, 3, 4]
    assert dumped() == {0: [0, 1], 1: [2, 3], 3: [4, 5], 4: [6, 7]}


def test_a_step_that_returns_nothing_keeps_numbers_and_ids():
    class Choosy(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (1, 2, 3) else self.loss(batch)

    fitted(OpwatchCallback(config(dump=DUMPED, nan_check={})), module=Choosy())
    assert steps() == [0, 1, 2, 3]
    assert dumped()[2] == [8, 9, 10, 11]
    assert not warnings()


def test_a_step_that_fetches_for_itself_is_watched_without_ids():
    class Fetching(Module):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    with pytest.raises(opwatch.ConfigError, match="dataloader_iter"):
        fitted(OpwatchCallback(config(nan_check={})), module=Fetching())
    callback = OpwatchCallback({"plugins": {"nan_check": {}}})
    with pytest.raises(opwatch.NonFiniteError, match=r"aten\.log \(forward\) at step 4"):
        fitted(callback, module=Fetching(), data=Samples(bad=[9]), accumulate_grad_batches=1)


def test_the_package_pytorch_lightning():
    import pytorch_lightning

    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    fitted(OpwatchCallback(config(dump=DUMPED)), module=Older(), package=pytorch_lightning)
    assert dumped()[3] == [12, 13, 14, 15]


def test_opwatch_run_works_without_the_callback_and_refuses_it(opwatch_run):
    Path("watch.yaml").write_text("{run_dir: run, sample_id: id, plugins: {nan_check: {}}}")
    start = f"import runpy\nglobals().update(runpy.run_path({__file__!r}))\n"
    Path("plain.py").write_text(start + "fitted(data=Samples(bad=[9]), held_out=Samples(4))")
    Path("both.py").write_text(start + "fitted(OpwatchCallback('watch.yaml'))")
    assert opwatch_run("plain.py")[0] == 3
    [found] = read_events("run", "nonfinite")
    assert (found["step"], found["samples"], found["dataset_indices"]) == (2, ["doc-9"], [9])
    status, _, stderr = opwatch_run("both.py")
    assert status == 2
    assert "with python instead of `opwatch run`" in " ".join(stderr.split())


def test_opwatch_run_saves_state_and_counts_on_through_a_second_fit(opwatch_run):
    Path("watch.yaml").write_text("run_dir: run\nplugins: {nan_check: {}}")
    Path("twice.py").write_text(
        f"import runpy\nglobals().update(runpy.run_path({__file__!r}))\n"
        "run_from(None, every_step(), max_steps=2)\nfitted(max_steps=2)"
    )
    assert opwatch_run("twice.py")[0] == 0
    assert [each["step"] for each in read_events("run", "step")] == [0, 1, 2, 3]
    [saved] = Path().rglob("step=2.ckpt")
    assert torch.load(saved)["callbacks"]["opwatch"]["ranks"][0]["step"] == 2


def test_no_plugins_state_makes_the_checkpoint_unreadable():
    run_from(None, OpwatchCallback(config(**ODD_STATES)), every_step(), max_steps=1)
    run_from("step=1.ckpt", callback := OpwatchCallback(config(**ODD_STATES)), max_steps=2)
    check_odd_states(callback.monitor)


def test_under_opwatch_run_the_plugin_loggers_feeds_the_trainers(opwatch_run):
    plugins = (
        "{loggers: {}, nan_check: {action: skip}, tensor_stats: {select: [param:head.weight]}}"
    )
    Path("watch.yaml").write_text(f"{{run_dir: run, sample_id: id, plugins: {plugins}}}")
    Path("plain.py").write_text(
        f"import runpy\nglobals().update(runpy.run_path({__file__!r}))\n"
        "fitted(data=Samples(20, [9]), logger=TensorBoardLogger('board'), log_every_n_steps=2)"
    )
    assert opwatch_run("plain.py")[0] == 0
    shown = board("board/lightning_logs/version_0")
    assert list(shown["opwatch/loss"]) == steps() == [0, 1, 2, 3, 4]
    assert shown["opwatch/nonfinite"] == {2: 1}
    assert list(shown["opwatch/tensor_stats/param/head.weight/l2"]) == [1, 3, 4]
    assert not Path("run/loggers").exists()
