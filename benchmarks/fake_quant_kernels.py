"""Time the quantizer on one large tensor, beside a copy, a scan and torch.ao.

python benchmarks/fake_quant_kernels.py [--mib 1024] [--only WORD ...]
"""

import argparse
import statistics
import warnings
from functools import partial

import torch
from torch.ao import quantization as ao

from opwatch_plugins.fake_quant import FakeQuantizer
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource
from opwatch_plugins.fake_quant.scheme import Scheme

AVERAGE = {"observer": "moving_average_abs_max"}
ZERO_POINT, STOCHASTIC = {"symmetric": False}, {"rounding": "stochastic"}
GROUPS = {"bits": 4, "group_size": 128}
# Each is a name, the options, and whether the scale is observed at every call.
CASES = [
    ("int8, per tensor", AVERAGE, False),
    ("int8, per row", {**AVERAGE, "axis": 0}, False),
    ("int8, per column", {**AVERAGE, "axis": 1}, False),
    ("int4, groups of 128", {"bits": 4, "group_size": 128}, False),
    ("fp8_e4m3, per tensor", {**AVERAGE, "format": "fp8_e4m3"}, False),
    ("mxfp8", {"format": "mxfp8"}, False),
    ("mxfp4", {"format": "mxfp4"}, False),
    ("mxfp4, down columns", {"format": "mxfp4", "axis": 0}, False),
    ("nvfp4", {"format": "nvfp4"}, False),
    ("nvfp4, down columns", {"format": "nvfp4", "axis": 0}, False),
    ("int8, per tensor, zero point", ZERO_POINT, False),
    ("int8, per row, zero point", {**ZERO_POINT, "axis": 0}, False),
    ("int8, per column, zero point", {**ZERO_POINT, "axis": 1}, False),
    ("int4, groups of 128, zero point", GROUPS | ZERO_POINT, False),
    ("int8, per tensor, stochastic", STOCHASTIC, False),
    ("int8, per column, stochastic", {**STOCHASTIC, "axis": 1}, False),
    ("int4, groups of 128, zero point, stochastic", GROUPS | ZERO_POINT | STOCHASTIC, False),
    ("fp8_e5m2, per tensor, stochastic", {**STOCHASTIC, "format": "fp8_e5m2"}, False),
    ("mxfp4, stochastic", {**STOCHASTIC, "format": "mxfp4"}, False),
    ("nvfp4, stochastic", {**STOCHASTIC, "format": "nvfp4"}, False),
    ("int8, per tensor", AVERAGE, True),
    ("int8, sliding window", {"observer": "range_abs_max"}, True),
    ("int8, per row", {**AVERAGE, "axis": 0}, True),
    ("int8, per column", {**AVERAGE, "axis": 1}, True),
    ("int4, groups of 32", {"bits": 4, "group_size": 32}, True),
    ("fp8_e4m3, per tensor", {**AVERAGE, "format": "fp8_e4m3"}, True),
    ("nvfp4", {"format": "nvfp4"}, True),
    ("int8, per tensor, zero point", AVERAGE | ZERO_POINT, True),
    ("int4, groups of 128, zero point", GROUPS | ZERO_POINT, True),
    ("fp8_e5m2, per tensor, stochastic", {**STOCHASTIC, "format": "fp8_e5m2"}, True),
]


def milliseconds(function, rounds=5, calls=5):
    """The median over rounds of back-to-back calls, by CUDA events."""
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function()  # keeps the GPU busy while the first timed call is launched
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times)


def waits_and_extra_bytes(function):
    """The host's waits in one call, and its peak memory beyond the output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        output = function()
        torch.cuda.set_sync_debug_mode("default")
    waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return waits, torch.cuda.max_memory_allocated() - before - output.nbytes


def frozen_in_training(quantizer, options):
    """The call that the plugin makes from `freeze_step`. In evaluation nothing is stochastic."""
    scheme, state = Scheme(**options), quantizer.state if quantizer.state.numel() else None
    return lambda x: QuantizerCall(scheme, ScaleSource.FROZEN, state, stream=quantizer.stream).run(
        x
    )


def contenders(x, words):
    for name, options, observing in CASES:
        if words and not any(word in name for word in words):
            continue
        quantizer = FakeQuantizer(**options)
        quantizer(x)
        if "rounding" in options and not observing:
            yield name, frozen_in_training(quantizer, options), observing
        else:
            yield name, quantizer.train(observing), observing
    if words:
        return
    symmetric = {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}
    for kind in (ao.FakeQuantize, ao.FusedMovingAvgObsFakeQuantize):
        for observing in (False, True):
            quantizer = kind(quant_min=-127, quant_max=127, **symmetric).cuda()
            if kind is ao.FusedMovingAvgObsFakeQuantize:
                quantizer.activation_post_process.to(x.dtype)  # it refuses mixed dtypes
            quantizer(x)
            quantizer.enable_observer(observing)
            yield f"torch.ao {kind.__name__}", quantizer, observing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--only", nargs="*", help="the cases whose names hold one of these")
    args = parser.parse_args()
    size = args.mib << 20
    warnings.simplefilter("ignore", DeprecationWarning)
    table = {}
    for dtype in (torch.float32, torch.bfloat16):
        normal = torch.randn(size // dtype.itemsize // 8192, 8192, dtype=dtype, device="cuda")
        for label, x in (("normal", normal), ("ReLU", normal.relu())):
            copy, scan = milliseconds(x.clone), milliseconds(x.sum)
            print(f"{dtype}, {label}: a copy takes {copy:.3f} ms, a scan (sum) {scan:.3f} ms")
            for name, quantizer, observing in contenders(x, args.only):
                call = partial(quantizer, x)
                ratio = milliseconds(call) / (copy + scan * observing)
                table.setdefault((observing, name), []).append(
                    (ratio, *waits_and_extra_bytes(call))
                )
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    show(table)


def show(table):
    columns = "float32 | after ReLU | bfloat16 | after ReLU | Host waits | Extra KiB"
    for observing, title in ((False, "Time / a copy"), (True, "Time / (a scan + a copy)")):
        print(f"\n| {title} | {columns} |\n{'|---' * 7}|")
        for (observes, name), results in table.items():
            if observes == observing:
                ratios, waits, extra = zip(*results, strict=True)
                times = " | ".join(f"{ratio:.2f}" for ratio in ratios)
                print(f"| {name} | {times} | {max(waits)} | {max(extra) / 1024:,.1f} |")


if __name__ == "__main__":
    main()
