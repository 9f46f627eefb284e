"""What nan_check costs the host: time when training on the CPU, and memory over a long run.

python benchmarks/nan_check_host.py [time] [memory]
"""

import argparse
import warnings
from pathlib import Path

import torch
import transformers
from timing import interleaved, show, unwatched, watched
from torch import nn
from workloads import DEVICE, Workload


class CpuWorkload(Workload):
    def step(self, batch):
        self.optimizer.zero_grad()
        self.loss(self.model, batch).backward()
        self.optimizer.step()


def checked(mode):
    return watched({"plugins": {"nan_check": {"mode": mode}}})


def time_on_cpu():
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    workload = CpuWorkload(
        model.train(),
        torch.optim.AdamW(model.parameters(), 1e-4),
        {"tokens": torch.randint(50257, (2, 128))},
        lambda m, b: m(b["tokens"], labels=b["tokens"]).loss,
    )
    variants = {
        "unwatched": unwatched,
        "every_op": checked("every_op"),
        "replay": checked("replay"),
        "detect_anomaly": lambda _: torch.autograd.set_detect_anomaly(True),
    }
    warnings.filterwarnings("ignore", "Anomaly Detection")
    title = f"distilgpt2's shape, 2 x 128 tokens, {torch.get_num_threads()} threads"
    show(title, interleaved(workload, variants, rounds=3, steps=2, warm_up=1))


def resident_mib():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def memory():
    """The model has a mask, so that every step has values to follow."""
    with torch.device(DEVICE):
        model, mask = nn.Linear(8, 8), torch.full((8, 8), -torch.inf).triu(1)
        batch = {"x": torch.randn(8, 8)}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    workload = CpuWorkload(model, optimizer, batch, lambda m, b: (m(b["x"]) + mask).exp().mean())
    for mode in ("every_op", "replay"):
        with checked(mode)(workload) as monitor:
            sizes = {}
            for step, batch in enumerate(monitor.batches([workload.batch] * 10_000), start=1):
                workload.step(batch)
                if step in (1000, 10_000):
                    sizes[step] = f"{resident_mib():.1f} MiB"
        print(f"{mode} on {DEVICE}, resident memory by step: {sizes}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    for part in parser.parse_args().parts:
        {"time": time_on_cpu, "memory": memory}[part]()
