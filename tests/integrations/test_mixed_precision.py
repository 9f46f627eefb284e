"""Both callbacks in bfloat16, and in float16 with GradScaler, with every plugin that they take.

An epoch has six steps, and a run two epochs.
"""

import math
import runpy
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from helpers.checking import MODES, same_state
from helpers.dump_support import rows
from helpers.support import read_events
from helpers.trainer_runs import (
    DUMPED,
    QUANTIZED,
    Net,
    Samples,
    config,
    dumped,
    observers,
    steps,
    warnings,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

HF, PL = (
    runpy.run_path(str(Path(__file__).with_name(f"test_{name}.py")))
    for name in ("hugging_face", "lightning")
)
COUNT, BAD, BAD_STEPS = 24, 17, [4, 10]
STATS = {"select": ["module:head", "param:*", "param_grad:*"], "format": "parquet"}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps one device and precision for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def under_trainer(device, precision, settings, bad=(), resumed=False):
    """Returns the model, the monitor and the names that the loggers were given."""
    callbacks, logs = [HF["OpwatchCallback"](settings)] if settings else [], HF["Logs"]()
    options = {"num_train_epochs": 2, "logging_steps": 3, "save_strategy": "epoch"}
    options |= {"use_cpu": device.type == "cpu", precision: True}
    trainer = HF["trainer_of"](*callbacks, logs, model=Net(0), data=Samples(COUNT, bad), **options)
    if (device.type, precision) == ("cpu", "fp16"):  # which Accelerate sets up only elsewhere
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.train("out/checkpoint-6" if resumed else None)
    return trainer.model, callbacks and callbacks[0].monitor, logs.seen.keys()


def under_lightning(device, precision, settings, bad=(), resumed=False):
    callbacks, logger = [PL["OpwatchCallback"](settings)] if settings else [], CSVLogger("csv")
    options = {"max_epochs": 2, "log_every_n_steps": 3, "accelerator": device.type, "devices": 1}
    if (device.type, precision) == ("cpu", "fp16"):  # "16-mixed" would turn into bfloat16
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    else:
        options["precision"] = {"bf16": "bf16-mixed", "fp16": "16-mixed"}[precision]
    saver = ModelCheckpoint("out", "{step}", save_top_k=-1, enable_version_counter=False)
    options |= {"logger": logger, "resume": "out/step=6.ckpt" if resumed else None}
    module, data = PL["Module"](0), Samples(COUNT, bad)
    PL["fitted"](*callbacks, saver, module=module, data=data, **options)
    header = Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0]
    return module, callbacks and callbacks[0].monitor, header.split(",")


def observing(mode):
    dump = {"fields": DUMPED["fields"] | {"pull": "grad:head"}, "params": ["head.weight"]}
    return {"nan_check": {"mode": mode, "action": "skip"}, "dump": dump, "tensor_stats": STATS}


def skipped(run_dir):
    return [event["step"] for event in read_events(run_dir, "step") if event["skipped"]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("train", [under_trainer, under_lightning])
class TestMixedPrecision:
    def test_observers_change_nothing_and_overflow_is_no_finding(
        self, train, precision, mode, device
    ):
        plain, _, _ = train(device, precision, None)
        watched, _, _ = train(device, precision, config(**observing(mode)))
        assert same_state([watched], [plain])
        assert not warnings()
        assert not read_events("run", "nonfinite")
        outputs = [row for row in rows("run/tensor_stats") if row["kind"] == "module"]
        dtype = {"bf16": "bfloat16", "fp16": "float16"}[precision]
        assert {row["dtype"] for row in outputs} == {dtype}
        if precision == "fp16":  # the first scale is too large
            assert outputs[0]["loss_scale"] == 65536 > outputs[-1]["loss_scale"]
            assert 0 in skipped("run") and len(skipped("run")) < 9
        else:
            assert not skipped("run")

    def test_a_bad_batch_is_skipped_and_a_resume_is_exact(self, train, precision, mode, device):
        plugins = observing(mode) | {"fake_quant": QUANTIZED}
        expected, whole, logged = train(device, precision, config("whole", **plugins), [BAD])
        found = [(e["step"], e["op"], e["samples"]) for e in read_events("whole", "nonfinite")]
        assert found == [(step, "aten.log", [f"doc-{BAD}"]) for step in BAD_STEPS]
        assert set(BAD_STEPS) <= set(skipped("whole"))
        weights = [row["values"] for row in rows("whole/dump/_params")]
        assert [n for n in range(1, 12) if weights[n] == weights[n - 1]] == [
            step for step in skipped("whole") if step
        ]
        assert weights[0] != weights[-1] and all(map(math.isfinite, weights[-1]))
        assert dumped("whole") == {n: [*range(n % 6 * 4, n % 6 * 4 + 4)] for n in range(12)}
        names = "nonfinite", "tensor_stats/param/head.weight/l2", "fake_quant/input/head/snr_db"
        assert {f"opwatch/{name}" for name in names} <= set(logged)

        resumed, rest, _ = train(device, precision, config(**plugins), [BAD], resumed=True)
        assert steps() == list(range(6, 12))
        assert same_state([resumed], [expected])
        assert observers(rest) == observers(whole)
        assert set(warnings("whole") + warnings()) <= {"nonfinite"}
