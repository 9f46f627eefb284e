"""Helpers for the tests of fake_quant."""

from pathlib import Path

import torch

RECORDINGS = Path(__file__).parent / "fake_quant" / "recordings"
FORMATS = ["int", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4"]
STATEFUL = ["range_abs_max", "moving_average_abs_max", "ema_abs_max"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same_bits(actual, expected, note=""):
    """Zeros must have the same sign. Any NaN equals any other."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}\n{text}"
    )
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all(), note
