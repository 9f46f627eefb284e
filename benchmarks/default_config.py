"""What the default config costs, and each of its checks beside `nan_check`.

python benchmarks/default_config.py [WORKLOAD...]
"""

import argparse

from timing import interleaved, show, unwatched, watched
from workloads import ALL, build

from opwatch.config.default import DEFAULT


def with_only(*keys):
    return watched(DEFAULT | {"plugins": {key: DEFAULT["plugins"][key] for key in keys}})


VARIANTS = {
    "unwatched": unwatched,
    "the default": watched(DEFAULT),
    "nan_check": with_only("nan_check"),
    "nan_check and spike_check": with_only("nan_check", "spike_check"),
    "nan_check and loop_check": with_only("nan_check", "loop_check"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=ALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=256)
    options = parser.parse_args()
    for name in options.workloads:
        # The checks look closely at a run's first 64 steps, and then at one in 256.
        show(name, interleaved(build(name), VARIANTS, options.rounds, options.steps, warm_up=66))


if __name__ == "__main__":
    main()
