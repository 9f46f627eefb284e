"""Throughput of GPT-2 under `tensor_stats` and `dump`, beside the same work in plain hooks.

python benchmarks/dump_training.py [--rounds 3] [--beside TREE] [every-step] [sampled]
"""

import argparse
import statistics

import released
import torch
import workloads
from plain_hooks import hooked_dump, hooked_statistics
from timing import beside, interleaved, now, show, unwatched, watched

EVERYTHING = ["module:*", "param:*", "param_grad:*"]
LAST_HIDDEN = "transformer.ln_f"
PERIOD = 100


def stats(**options):
    return watched({"plugins": {"tensor_stats": {"select": EVERYTHING, **options}}})


def every_step(workload, rounds, package):
    variants = {
        "unwatched": unwatched,
        "tensor_stats": stats(),
        "with histogram, fingerprint": stats(histogram=True, fingerprint=True),
        "statistics in hooks": hooked_statistics(1),
    }
    times = interleaved(workload, beside(package, variants), rounds, steps=5)
    show("Statistics at every step", times)


def new_samples(workload, steps):
    size = len(workload.batch["id"])
    for step in range(steps):
        workload.batch = {**workload.batch, "id": torch.arange(size) + step * size}
        yield workload.batch


def seconds_a_step(workload, variant, warm_up=2):
    """Over a whole period, in which statistics are due once and every sample is new."""
    with variant(workload) as monitor:
        batches = new_samples(workload, warm_up + PERIOD + 1)
        if hasattr(monitor, "batches"):
            batches = monitor.batches(batches)
        for number, batch in enumerate(batches):
            if number == warm_up:
                start = now()
            elif number == warm_up + PERIOD:
                seconds = now() - start
            workload.step(batch)
    return seconds / PERIOD


def sampled(workload, rounds, package):
    dump = {"mode": "hash", "interval": 100, "fields": {"hidden": f"module:{LAST_HIDDEN}"}}
    variants = {
        "unwatched": unwatched,
        "tensor_stats, every 100": stats(every_steps=PERIOD),
        "dump, 1 in 100": watched({"sample_id": "id", "plugins": {"dump": dump}}),
        "statistics in hooks": hooked_statistics(PERIOD),
        "dump in a hook": hooked_dump(LAST_HIDDEN, 100),
    }
    variants = beside(package, variants)
    times = {name: [] for name in variants}
    for _ in range(rounds):
        for name, variant in variants.items():
            times[name].append(seconds_a_step(workload, variant))
    show("Sampled", {name: statistics.median(each) for name, each in times.items()})


def main():
    parts = {"every-step": every_step, "sampled": sampled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=3)
    released.add_option(parser)
    options = parser.parse_args()
    workload = workloads.build("gpt2")
    for name in options.parts or parts:
        parts[name](workload, options.rounds, options.beside)


if __name__ == "__main__":
    main()
