"""What nan_check costs, beside the other ways to look for a NaN.

python benchmarks/nan_check.py [scan] [every_op] [replay] [diagnosis] [--beside TREE]
"""

import argparse
import statistics
import warnings
from contextlib import contextmanager
from functools import partial
from itertools import product

import released
import torch
from timing import beside, interleaved, now, show, unwatched, watched
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workloads import ALL, DEVICE, FULL_SIZE, STANDARD, build
from yardstick import yardstick

import opwatch
from opwatch.gpu.budget import Budget
from opwatch.gpu.slots import Slots
from opwatch.scan.scanner import Scanner


def checked(late=False, package=opwatch, **options):
    config = {"sample_id": "id", "plugins": {"nan_check": options}}
    return watched(config | {"decide": "late"} if late else config, package)


class DoesNothing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class IsFinite(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if torch.is_tensor(output) and output.is_floating_point():
                bool(output.isfinite().all())
        return result


@contextmanager
def hugging_face(workload):
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(workload.model)
    yield
    for module in workload.model.modules():
        module._forward_hooks.clear()


@contextmanager
def bare_wait(workload):
    """The least that `decide: now` can cost: the update is queued, and backward is waited for."""
    marks = []

    def mark(*_):
        marks.extend([torch.cuda.current_stream().record_event()] if FULL_SIZE else [])

    def wait(*_):
        while marks:
            marks.pop().synchronize()

    with (
        workload.optimizer.register_step_pre_hook(mark),
        workload.optimizer.register_step_post_hook(wait),
    ):
        yield


def scan():
    scanner = Scanner(lambda device, width: Slots(device, width, Budget(None, None)))
    print("Scan of 1 GiB")
    for dtype in (torch.float32, torch.bfloat16):
        tensor = torch.randn(2**30 // dtype.itemsize, dtype=dtype, device="cuda")
        spoiled = tensor.masked_fill(tensor > 0, torch.nan)
        variants = {
            "torch.sum": tensor.sum,
            "scan": lambda t=tensor: scanner.start([(t, None)], 16),
            "scan, half of it NaN": lambda t=spoiled: scanner.start([(t, None)], 16),
            "isfinite().all()": lambda t=tensor: t.isfinite().all(),
        }
        times = {name: [] for name in variants}
        for _ in range(7):
            for name, function in variants.items():
                function()
                start = now()
                for _ in range(20):
                    function()
                times[name].append((now() - start) / 20)
        scanner.collect()
        show(str(dtype), {name: statistics.median(each) for name, each in times.items()}, digits=3)


def waits_and_memory(workload, variant):
    """In a steady step: the host's waits for the GPU, and the peak of device memory in MiB."""
    with variant(workload) as monitor:
        batches = iter(monitor.batches([workload.batch] * 6) if monitor else [workload.batch] * 6)
        for _ in range(3):
            workload.step(next(batches))
        torch.cuda.reset_peak_memory_stats()
        waits, synchronize = [], torch.cuda.Event.synchronize
        torch.cuda.Event.synchronize = lambda event: waits.append(synchronize(event))
        with warnings.catch_warnings(record=True) as implicit:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            for batch in batches:
                workload.step(batch)
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.Event.synchronize = synchronize
        waits += [each for each in implicit if "synchronizing" in str(each.message)]
        return len(waits) / 3, torch.cuda.max_memory_allocated() / 2**20


def show_extras(workload, variant):
    if FULL_SIZE:
        base, ours = waits_and_memory(workload, unwatched), waits_and_memory(workload, variant)
        print(f"  extra waits a step {ours[0] - base[0]:.2f}, memory {ours[1] - base[1]:.1f} MiB")


def every_op(workloads, rounds, steps, package):
    ours = beside(package, {"every_op": checked()}) | {
        "the yardstick": yardstick,
        "a mode that does nothing": lambda _: DoesNothing(),
    }
    others = {
        "detect_anomaly": lambda _: torch.autograd.set_detect_anomaly(True),
        "DebugUnderflowOverflow": hugging_face,
        "isfinite().all()": lambda _: IsFinite(),
    }
    for name, workload in workloads():
        times = interleaved(workload, {"unwatched": unwatched} | ours, rounds, steps, warm_up=3)
        show(name, times)
        print(f"  every_op has {times['the yardstick'] / times['every_op']:.3f} of the yardstick")
        show("", interleaved(workload, {"unwatched": unwatched} | others, 1, steps=2, warm_up=1))
        show_extras(workload, checked())


def diagnosis_seconds(workload, package, **options):
    """How much longer a step takes when its first layer makes every value bad."""
    poisoned = []

    def poison(module, args, output):
        return output * torch.ones_like(output[..., :1]).log().reciprocal() if poisoned else output

    layers = [
        m for m in workload.model.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Embedding)
    ]
    with (
        layers[0].register_forward_hook(poison),
        checked(package=package, mode="replay", **options)(workload) as monitor,
    ):
        try:
            for number, batch in enumerate(monitor.batches([workload.batch] * 4)):
                if number == 2:
                    start = now()
                    workload.step(batch)
                    healthy = now() - start
                    poisoned.append(True)
                    start = now()
                else:
                    workload.step(batch)
        except package.NonFiniteError as error:
            assert error.finding.op == "aten.reciprocal", error.finding
        return now() - start - healthy


def replay(workloads, rounds, steps, package):
    options = {"mode": "replay", "action": "skip"}
    at_once = {"unwatched": unwatched} | beside(package, {"now": checked(**options)})
    variants = at_once | {"late": checked(late=True, **options), "a bare wait": bare_wait}
    counters = torch._dynamo.utils.counters

    def graphs():
        return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    for name, workload in workloads():
        workload.step(workload.batch)
        before = graphs()
        show(name, interleaved(workload, variants, rounds, steps, warm_up=4))
        print(f"  graphs and breaks: {before} unwatched, {graphs()} after watching")
        show_extras(workload, variants["late"])
        if name in STANDARD:
            workload.optimizer = type(workload.optimizer)(
                workload.model.parameters(), 1e-4, **({"momentum": 0.9} if "resnet" in name else {})
            )
            show(
                f"{name}, not fused", interleaved(workload, at_once, rounds, steps // 2, warm_up=4)
            )


def diagnosis(workloads, rounds, earlier):
    for name, workload in workloads():
        healthy = interleaved(workload, {"unwatched": unwatched}, rounds=1)["unwatched"]
        for action, package in product(("raise", "skip"), filter(None, (opwatch, earlier))):
            seconds = partial(diagnosis_seconds, workload, package, action=action)
            alone, saving = (
                statistics.median(seconds(bundle_mb=cap) for _ in range(rounds)) / healthy
                for cap in (0, 256)
            )
            title = f"{name}, {action}, {package.__version__}"
            print(f"{title}: {alone:.1f} steps' time, {saving:.1f} with a bundle", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["scan", "every_op", "replay", "diagnosis"])
    parser.add_argument("--workloads", nargs="+", choices=ALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="timed in each round")
    released.add_option(parser)
    args = parser.parse_args()
    timing = args.rounds, args.steps, args.beside
    print(torch.cuda.get_device_name() if FULL_SIZE else DEVICE, "torch", torch.__version__)
    warnings.filterwarnings("ignore", "Anomaly Detection")

    def workloads(names=STANDARD):
        return ((name, build(name)) for name in args.workloads or names)

    parts = {
        "scan": scan,
        "every_op": lambda: every_op(workloads, *timing),
        "replay": lambda: replay(lambda: workloads(ALL), *timing),
        "diagnosis": lambda: diagnosis(workloads, args.rounds, args.beside),
    }
    for part in args.parts:
        parts[part]()


if __name__ == "__main__":
    main()
