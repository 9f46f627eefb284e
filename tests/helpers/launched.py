"""Scripts that know nothing of opwatch, and a way to start them that leaves no process behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from helpers.support import read_events

WATCH = "plugins: {nan_check: {mode: replay, action: skip}}"
#: Rank 1 meets a bad sample in step 2 of 4.
TRAINING = """
import os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.log()).square().mean()

def samples(rank):
    x = torch.ones(8, 3)
    x[5] -= 2 * (rank == 1)
    return x

def train(rank, model, **loading):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(samples(rank), 2, **loading):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()

def train_together(rank, method="env://"):
    dist.init_process_group("gloo", method, world_size=2, rank=rank)
    train(rank, torch.nn.parallel.DistributedDataParallel(Net(3, 1)))
    dist.destroy_process_group()
"""
BY_VARIABLES = f"""{TRAINING}
train_together(int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]))
"""
LIGHTNING = f"""{TRAINING}
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(3, 1)
    def train_dataloader(self):
        return DataLoader(samples(self.global_rank), 2)
    def training_step(self, x):
        return self.net(x)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

if __name__ == "__main__":
    off = "logger enable_checkpointing enable_progress_bar use_distributed_sampler".split()
    options = dict.fromkeys(off, False) | dict(accelerator="cpu", devices=2, max_epochs=1)
    lightning.Trainer(strategy=sys.argv[1], **options).fit(Module())
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return str(unused.getsockname()[1])


def launch(script, *commands, variables=({},), config=WATCH):
    """Run each command with Python, all at once. Gives the first one's status, and all output."""
    Path("train.py").write_text(script)
    Path("watch.yaml").write_text(config)
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path[1:]])
    with Path("output").open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        jobs = [
            subprocess.Popen([sys.executable, *command], env=shared | own, **options)
            for command, own in zip(commands, variables, strict=True)
        ]
        try:
            statuses = [job.wait(280) for job in jobs]
        finally:
            for job in jobs:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
    return max(statuses, key=abs), Path("output").read_text()


def assert_skipped_together(attempt=0, sample=5):
    """In the one run folder, both ranks have left out step 2, and rank 1 has named its sample."""
    [folder] = Path("runs").iterdir()
    events = [each for each in read_events(folder) if each["attempt"] == attempt]
    steps = [(e["rank"], e["step"], e["skipped"]) for e in events if e["event"] == "step"]
    assert steps == [(rank, step, step == 2) for rank in (0, 1) for step in range(4)]
    [found] = [each for each in events if each["level"] != "info"]
    assert (found["rank"], found["step"], found["op"]) == (1, 2, "aten.log")
    assert found["dataset_indices"] == [sample]
    assert [(e["rank"], e["error"]) for e in events if e["event"] == "end"] == [
        (0, None),
        (1, None),
    ]
    assert len({each["run_id"] for each in events}) == 1
    return folder


RUN = "opwatch", "run", "-c", "watch.yaml", "train.py"


def by_lightning(strategy):
    status, output = launch(LIGHTNING, ["-m", *RUN, strategy])
    assert status == 0 and "saw no training step" not in output, output
    return assert_skipped_together(attempt=int(strategy != "ddp"))


def by_accelerate():
    command = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    status, output = launch(BY_VARIABLES, [*command, "-m", *RUN])
    assert status == 0, output
    assert_skipped_together()


def by_srun():
    """It sets no RANK, so the ranks know nothing of each other until the script makes its group."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_JOB_ID": "7"}
    tasks = [job | {"SLURM_NTASKS": "2", "SLURM_PROCID": str(rank)} for rank in (0, 1)]
    status, output = launch(BY_VARIABLES, *[["-m", *RUN]] * 2, variables=tasks)
    assert status == 0, output
    assert_skipped_together()


ZERO3_TRAINER = """
import argparse, torch
from helpers import engine_runs as runs
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", required=True)
parser.add_argument("--setup")
runs.start_deepspeed()
setup = runs.Setup(parser.parse_args().setup)
with runs.accelerate_on_any_device(setup):
    trainer = runs.trainer_for(setup, setup.samples("forward"))
    trainer.train()
    assert all(each.isfinite().all() for each in runs.weights_of(trainer.model_wrapped).values())
"""


def by_deepspeed(setup="zero3 trainer"):
    command = ["-m", "deepspeed.launcher.runner", "--num_gpus", "2"]
    command += ["--master_addr", "127.0.0.1", "--master_port", free_port(), "--module"]
    on_cpu = {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2"}
    status, output = launch(ZERO3_TRAINER, [*command, *RUN, "--setup", setup], variables=[on_cpu])
    assert status == 0, output
    assert_skipped_together(sample=16)
