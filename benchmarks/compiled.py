"""What statistics and fake quantization cost inside a compiled GPT-2.

python benchmarks/compiled.py [VARIANT...] [--mode reduce-overhead]

Each variant compiles in a process of its own, and the processes are then timed in turns.
"""

import argparse
import statistics
import time

import torch
from timing import now, show, unwatched, watched
from workloads import FULL_SIZE, build

import opwatch

BLOCKS = ["module:*.attn", "module:*.mlp"]
LINEAR = ("*.c_attn", "*.c_proj", "*.c_fc")
EIGHT_BITS = [
    {"select": selector, "bits": 8}
    for layer in LINEAR
    for selector in (f"param:{layer}.weight", f"input:{layer}")
]
VARIANTS = {
    "unwatched": None,
    "blocks": {"tensor_stats": {"select": BLOCKS}},
    "blocks-every-100": {"tensor_stats": {"select": BLOCKS, "every_steps": 100}},
    "everything": {"tensor_stats": {"select": ["module:*", "param:*", "param_grad:*"]}},
    "8-bit": {"fake_quant": {"rules": EIGHT_BITS}},
}
WARM_UP = 4


def measure(name, options, barrier, turn, results):
    """Puts the mean seconds a step into `results`. The rounds cover 100 steps by default."""
    workload, plugins = build("gpt2"), VARIANTS[name]
    workload.model.loss_type = "ForCausalLM"  # Without it, a logged warning breaks the graph.
    backend = "inductor" if FULL_SIZE else "eager"
    workload.model.compile(fullgraph=True, backend=backend, mode=options.mode)
    variant = unwatched if plugins is None else watched({"sample_id": "id", "plugins": plugins})
    with variant(workload) as monitor:
        batches = [workload.batch] * (WARM_UP + options.rounds * (1 + options.steps))
        batches = iter(
            monitor.batches(batches) if isinstance(monitor, opwatch.Monitor) else batches
        )
        start = time.perf_counter()
        for _ in range(WARM_UP):
            workload.step(next(batches))
        print(f"{name}: compiled in {now() - start:.0f} s", flush=True)
        torch.cuda.empty_cache()  # The variants share one GPU.
        times = []
        for _ in range(options.rounds):
            barrier.wait()
            with turn:
                workload.step(next(batches))  # It fills the allocator's cache again.
                start = now()
                for _ in range(options.steps):
                    workload.step(next(batches))
                times.append((now() - start) / options.steps)
                torch.cuda.empty_cache()
    print(f"{name}: rounds of", *(f"{1000 * each:.1f}" for each in times), "ms", flush=True)
    results[name] = statistics.mean(times)


def run(name, options, barrier, turn, results):
    try:
        measure(name, options, barrier, turn, results)
    except BaseException:
        barrier.abort()  # The others would wait for ever.
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS)[1:])
    parser.add_argument("--mode", help="of torch.compile")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    names = ["unwatched", *options.variants]
    context = torch.multiprocessing.get_context("spawn")
    shared = context.Barrier(len(names)), context.Lock(), context.Manager().dict()
    jobs = [context.Process(target=run, args=(name, options, *shared)) for name in names]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    show("GPT-2, compiled", {name: shared[-1][name] for name in names})


if __name__ == "__main__":
    main()
