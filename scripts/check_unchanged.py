"""Holds `every_op` to PyTorch's own samples of ops, modules and optimizers.

Each runs unwatched and watched, and results, gradients, state and the random stream must be the
same to the bit. Only where PyTorch picks another formula under any dispatch mode may they differ,
by rounding. The whole takes tens of minutes on one core.
"""

import argparse
import gc
import io
import json
import multiprocessing
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext, redirect_stderr
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs as optimizer_inputs,
)
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opwatch

#: A variant's name, its dtype, and whether it runs under autocast.
VARIANTS = {
    "float32": (torch.float32, False),
    "bfloat16": (torch.bfloat16, False),
    "complex64": (torch.complex64, False),
    "int64": (torch.int64, False),
    "autocast": (torch.float32, True),
}
#: Their results are uninitialised memory.
UNDEFINED = ("*empty*", "resize_", "resize_as_")
#: LAPACK's default driver for it rounds differently from call to call.
UNSTEADY = ("op/linalg.lstsq*",)
#: The manual's exception: on the CPU it loses autocast, since it cannot be told from `pinverse`.
EXCEPTED = {"cpu": ("op/linalg.pinv*/autocast",), "cuda": ()}


class BareMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def op_samples(info, device, dtype):
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    for sample in info.sample_inputs(device, dtype, requires_grad=differentiable):
        yield partial(differentiated, info, (sample.input, *sample.args), sample.kwargs)


def module_samples(info, device, dtype):
    for training in (True, False):
        for sample in info.module_inputs_func(
            info, device=device, dtype=dtype, requires_grad=True, training=training
        ):
            if (given := sample.forward_input) is not None:
                made = sample.constructor_input
                module = info.module_cls(*made.args, **made.kwargs).to(device, dtype)
                yield partial(differentiated, module.train(training), given.args, given.kwargs)


def optimizer_samples(info, device, dtype):
    for sample in optimizer_inputs(device, dtype, info, skip=("differentiable",)):
        weights = [torch.randn(3, 4, device=device, dtype=dtype).requires_grad_() for _ in "ab"]
        yield partial(trained, info, weights, sample.kwargs)


def differentiated(function, args, kwargs, autocast):
    with autocast:
        result = function(*args, **kwargs)
    given = tree_leaves((args, kwargs))
    if isinstance(function, torch.nn.Module):
        given += [*function.parameters(), *function.buffers()]
    given = [each for each in given if torch.is_tensor(each)]
    outputs = [each for each in tree_leaves(result) if getattr(each, "requires_grad", False)]
    inputs = [each for each in given if each.requires_grad]
    if not (outputs and inputs):
        return result, given
    slopes = [torch.randn_like(o) if o.layout == torch.strided else o.detach() for o in outputs]
    return result, given, torch.autograd.grad(outputs, inputs, slopes, allow_unused=True)


def trained(info, weights, options, autocast):
    optimizer = info.optim_cls(weights, **options)

    def closure():
        optimizer.zero_grad()
        with autocast:
            loss = (weights[0] @ weights[1].mH).abs().mean()
        loss.backward()
        for weight in weights if info.only_supports_sparse_grads else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return weights, optimizer.state_dict()["state"]


def all_cases(device):
    """By name, what makes the case's samples, and whether they run under autocast."""
    cases = {}
    for variant, (dtype, autocast) in VARIANTS.items():
        ops = [
            (f"op/{info.full_name}", op_samples, info)
            for info in op_db
            if dtype in info.supported_dtypes(device) and not matches(info.name, UNDEFINED)
        ]
        modules = [(f"module/{info.name}", module_samples, info) for info in module_db]
        optimizers = [(f"optimizer/{info.name}", optimizer_samples, info) for info in optim_db]
        for name, samples, info in ops if dtype is torch.int64 else ops + modules + optimizers:
            cases[f"{name}/{variant}"] = partial(samples, info, device, dtype), autocast
    return {name: case for name, case in cases.items() if not matches(name, EXCEPTED[device])}


def matches(name, globs):
    return any(fnmatchcase(name, glob) for glob in globs)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def outcomes(name, monitor):
    """For each sample, the leaves of what it gave, or its error."""
    samples, autocast = CASES[name]
    seed(ARGS.seed)
    runs, found = list(islice(samples(), ARGS.most)), []
    with monitor:
        for run in runs:
            seed(ARGS.seed)
            try:
                result = run(torch.autocast(ARGS.device, torch.bfloat16, enabled=autocast))
                found.append(tree_leaves((result, torch.rand(2, device=ARGS.device))))
            except Exception as error:
                found.append(error)
    return found


def difference(found, expected, exact=True):
    if isinstance(found, Exception) or isinstance(expected, Exception):
        return f"gave {found!r} in place of {expected!r}"
    try:
        for pair in zip(found, expected, strict=True):
            if torch.is_tensor(pair[1]) or isinstance(pair[1], float | complex):
                tolerance = 0 if exact else rounding_of(pair[1])
                torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)
            else:
                assert pair[0] == pair[1], pair
    except (AssertionError, ValueError) as error:
        return " ".join(str(error).split())
    return None


def rounding_of(value):
    inexact = torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
    return torch.finfo(value.dtype).eps ** 0.5 if inexact else 0


def check(name):
    """The case's name, its samples counted by outcome, and the first difference."""
    try:
        expected = outcomes(name, nullcontext())
    except Exception:  # PyTorch has no samples of this dtype.
        return name, Counter(), None
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        config = {"run_dir": folder, "plugins": {"nan_check": {"action": "warn"}}}
        found = outcomes(name, opwatch.Monitor(config))
        lines = [line for log in Path(folder).glob("events-*.jsonl") for line in log.open("rb")]
    for event in map(json.loads, lines):
        if event["level"] != "info" and event["event"] != "nonfinite":
            return name, Counter(), f"logged {event}"
    counts = Counter()
    again, bare = (cache(partial(outcomes, name, each)) for each in (nullcontext(), BareMode()))
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if isinstance(theirs, Exception):
            counts["refused by PyTorch"] += 1
        elif (problem := difference(ours, theirs)) is None:
            counts["the same to the bit"] += 1
        elif difference(again()[at], theirs):
            counts["not repeatable unwatched"] += 1
        elif difference(ours, theirs, exact=False):
            return name, counts, f"sample {at}: {problem}"
        elif matches(name, UNSTEADY):
            counts["not repeatable unwatched"] += 1
        elif difference(ours, bare()[at]) is None:
            counts[f"rounded as under any dispatch mode: {name.split('/')[1]}"] += 1
        else:
            return name, counts, f"sample {at}: {problem}"
    return name, counts, None


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", help="cases to run, like 'op/linalg.*/complex64'")
    parser.add_argument("--sample", type=int, help="also draw this many cases of each kind")
    parser.add_argument("--most", type=int, help="the most samples of one case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--jobs", type=int, default=1)
    return parser.parse_args()


def chosen():
    if not (ARGS.globs or ARGS.sample):
        return list(CASES)
    names = [name for name in CASES if matches(name, ARGS.globs)]
    draw = random.Random(ARGS.seed)
    for kind, variant in product(("op", "module", "optimizer"), VARIANTS):
        pool = [name for name in CASES if fnmatchcase(name, f"{kind}/*/{variant}")]
        names += draw.sample(pool, min(ARGS.sample or 0, len(pool)))
    return list(dict.fromkeys(names))


def main():
    names, total, failures = chosen(), Counter(), 0
    alone = ARGS.jobs == 1
    with nullcontext() if alone else multiprocessing.get_context("spawn").Pool(ARGS.jobs) as pool:
        results = map(check, names) if alone else pool.imap_unordered(check, names)
        for done, (name, counts, problem) in enumerate(results, start=1):
            total += counts
            if problem:
                failures += 1
                print(f"{name}: {problem[:300]}", flush=True)
            if done % 500 == 0:
                print(f"{done} of {len(names)} cases", file=sys.stderr, flush=True)
    print(f"{len(names)} cases, of which {failures} differ. Samples:")
    for outcome, count in total.most_common():
        print(f"{count:8} {outcome}")
    return 1 if failures or not total else 0


# Each worker runs these lines too.
warnings.simplefilter("ignore")
ARGS = parse()
CASES = all_cases(ARGS.device)
gc.freeze()  # Leaving a monitor searches the heap for tags.

if __name__ == "__main__":
    sys.exit(main())
