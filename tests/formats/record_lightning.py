"""Records a Lightning checkpoint of two ranks: `python tests/formats/record_lightning.py NEW_FILE`.

Like those of record.py, a sample that is committed is never recorded again.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

from opwatch.integrations.lightning import OpwatchCallback

RULES = [{"select": "input:head", "observer": "moving_average_abs_max"}]
CONFIG = {"run_dir": "run", "plugins": {"fake_quant": {"rules": RULES}, "tensor_stats": {}}}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.head(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(callbacks, value, epochs, checkpoint=None, **options):
    """An epoch is two steps, on features that all have that `value`."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, max_epochs=epochs, **quiet, **options
    )
    loader = DataLoader(torch.full((4, 2), value), 2)
    trainer.fit(Module(), loader, ckpt_path=checkpoint, weights_only=True)
    return trainer


def first_epoch(rank, world, target):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    options = {"strategy": "ddp", "devices": world, "use_distributed_sampler": False}
    fit([OpwatchCallback(CONFIG)], 2.0 + rank, 1, **options).save_checkpoint(target)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    from helpers.gloo_ranks import run_ranks

    target = Path(sys.argv[1]).resolve()
    target.touch(exist_ok=False)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        run_ranks(2, first_epoch, target)
