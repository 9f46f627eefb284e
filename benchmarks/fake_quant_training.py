"""Time GPT-2's step with 8-bit weights and activations, beside torch.ao on the same tensors.

python benchmarks/fake_quant_training.py [--rounds 3] [--beside TREE]
"""

import argparse
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial

import released
import torch
from timing import beside, interleaved, show, unwatched, watched
from torch.ao import quantization as ao
from torch.nn.utils import parametrize
from workloads import DEVICE, build

LAYERS = ("c_attn", "c_proj", "c_fc")  # every matrix in a block; each one's weight and input


def with_opwatch(weight_axis, **options):
    average = {"observer": "moving_average_abs_max"}
    rules = [
        {"select": "param:*.c_*.weight", "axis": weight_axis, **average},
        {"select": "input:*.c_*", **average},
    ]
    return watched({"plugins": {"fake_quant": {"rules": rules, **options}}})


def ao_quantizer(kind, axis=None):
    options = {"observer": ao.MovingAverageMinMaxObserver, "qscheme": torch.per_tensor_symmetric}
    if axis is not None:
        observer, qscheme = ao.MovingAveragePerChannelMinMaxObserver, torch.per_channel_symmetric
        options = {"observer": observer, "qscheme": qscheme, "ch_axis": axis}
    return kind(quant_min=-127, quant_max=127, dtype=torch.qint8, **options).to(DEVICE)


def quantize_input(quantizer, layer, args):
    (x,), observer = args, quantizer.activation_post_process
    if (
        isinstance(quantizer, ao.FusedMovingAvgObsFakeQuantize)
        and observer.min_val.dtype != x.dtype
    ):
        observer.to(x.dtype)  # it refuses mixed dtypes
    return quantizer(x)


@contextmanager
def with_ao(kind, weight_axis, workload):
    layers = [layer for path, layer in workload.model.named_modules() if path.endswith(LAYERS)]
    with ExitStack() as undo:
        for layer in layers:
            parametrize.register_parametrization(layer, "weight", ao_quantizer(kind, weight_axis))
            undo.callback(parametrize.remove_parametrizations, layer, "weight", False)
            hook = partial(quantize_input, ao_quantizer(kind))
            undo.enter_context(layer.register_forward_pre_hook(hook))
        yield


def variants(weight_axis):
    return {
        "not quantized": unwatched,
        "fake_quant": with_opwatch(weight_axis),
        "with stats at every step": with_opwatch(weight_axis, every_steps=1),
        "torch.ao FakeQuantize": partial(with_ao, ao.FakeQuantize, weight_axis),
        "torch.ao fused": partial(with_ao, ao.FusedMovingAvgObsFakeQuantize, weight_axis),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    released.add_option(parser)
    args = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    workload = build("gpt2")
    for title, axis in (("One scale for each weight", None), ("One for each of its rows", 0)):
        show(
            title, interleaved(workload, beside(args.beside, variants(axis)), args.rounds, steps=4)
        )


if __name__ == "__main__":
    main()
