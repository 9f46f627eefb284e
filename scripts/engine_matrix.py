"""Runs the checks of tests/helpers/engine_runs.py in every mix, and more launchers than the tests.

python scripts/engine_matrix.py engines [--backend nccl] [--ranks N] [--only WORD...] [--every N]
python scripts/engine_matrix.py launchers
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "tests"))

from helpers import launched
from helpers.engine_runs import run_checks
from helpers.gloo_ranks import run_ranks

ENGINES = "zero1", "zero2", "zero3", "fsdp1", "fsdp1 orig"
MODES = [{"mode": mode} for mode in ("replay", "every_op")]


def checks():
    for engine, precision in itertools.product(ENGINES, ("", "bf16", "fp16")):
        extras = ["accumulate", "offload accumulate" if "zero" in engine else "keep"]
        for extra, mode in zip(["", *extras], itertools.cycle(MODES), strict=False):
            setup = f"{engine} {precision} {extra}"
            yield "observes", setup, mode
            yield "skips", setup, mode | {"fault": "backward" if extra == extras[1] else "forward"}
        if precision == "fp16":
            yield from (("finds_its_scale", f"{engine} fp16", mode) for mode in MODES)
    for engine, mode in itertools.product(ENGINES, MODES):
        for action, fault in itertools.product(("raises", "warns"), ("forward", "backward")):
            yield action, engine, mode | {"fault": fault}
    for engine, front in itertools.product(ENGINES, ("accelerate", "trainer")):
        yield "skips", f"{engine} {front} bf16 accumulate", {}
        yield "observes", f"{engine} {front}", {}
    for engine in ENGINES:
        for check in "saves_the_guilty_call", "balances", "refuses_fake_quant":
            yield check, engine, {}
        yield "skips", engine, {"given": False, "decide": "late"}
        yield from (("proves_a_spike", engine, {"action": each}) for each in ("warn", "skip"))
        for front in "", "accelerate accumulate", "trainer bf16":
            yield "is_quiet_by_default", f"{engine} {front}", {"steps": 70}
    for engine, reentrant in ("zero2", False), ("zero3", True), ("zero3", False), ("fsdp1", False):
        yield "fine_tunes_and_resumes", f"{engine} trainer", {"reentrant": reentrant}
    yield "skips", "fsdp1 orig lightning accumulate", {}
    for setup in "zero0", "zero0 bf16", "zero1 bf16 wide", "zero2 direct accumulate":
        yield from ((check, setup, {}) for check in ("skips", "observes"))


def engines(options):
    chosen = [each for each in checks() if set(options.only) <= {each[0], *each[1].split()}]
    chosen = chosen[:: options.every]
    seconds = 60 + 30 * len(chosen)
    arguments = run_checks, Path.cwd(), chosen, options.backend
    by_rank = run_ranks(options.ranks, *arguments, backend=None, seconds=seconds)
    for check, failures in zip(chosen, zip(*by_rank, strict=True), strict=True):
        yield check, next(filter(None, failures), None)


def launchers(options):
    jobs = {name: partial(launched.by_lightning, name) for name in ("ddp_spawn", "ddp_fork")}
    jobs |= {"accelerate launch": launched.by_accelerate, "srun": launched.by_srun}
    for name, job in jobs.items():
        with contextlib.chdir(tempfile.mkdtemp(dir=Path.cwd())):
            try:
                job()
            except Exception:
                yield name, traceback.format_exc()
            else:
                yield name, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["engines", "launchers"])
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="*", default=[], help="words of a check or a setup")
    parser.add_argument("--every", type=int, default=1, help="run only every Nth check")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list({"engines": engines, "launchers": launchers}[options.part](options))
    failed = [(name, failure) for name, failure in results if failure]
    for name, failure in failed:
        print(f"FAILED {name}\n{failure}")
    print(f"{len(results) - len(failed)} of {len(results)} passed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
