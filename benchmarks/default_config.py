"""What the default config costs, beside its `nan_check` alone.

python benchmarks/default_config.py [WORKLOAD...]
"""

import argparse
import statistics

from timing import seconds_a_step, show, unwatched, watched
from workloads import ALL, build

from opwatch.config.default import DEFAULT

ALONE = watched(DEFAULT | {"plugins": {"nan_check": DEFAULT["plugins"]["nan_check"]}})
#: Each with its steps of warm-up. The other checks look closely at a run's first 64 steps.
TURNS = [
    ("unwatched", unwatched, 4),
    ("nan_check", ALONE, 4),
    ("the default", watched(DEFAULT), 66),
    ("unwatched", unwatched, 4),
]


def measure(name, workload, rounds, steps):
    times = {key: [] for key, _, _ in TURNS}
    for key, variant, warm_up in TURNS * rounds:
        times[key].append(seconds_a_step(workload, variant, steps, warm_up))
    show(name, {key: statistics.median(each) for key, each in times.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=ALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=256)
    options = parser.parse_args()
    for name in options.workloads:
        measure(name, build(name), options.rounds, options.steps)


if __name__ == "__main__":
    main()
