"""Watching ops changes no result."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from helpers.checking import checked

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_unchanged.py"


def test_a_sample_of_pytorchs_own_ops_modules_and_optimizers():
    """In its own process, since importing the samples changes PyTorch's global flags."""
    command = [sys.executable, SCRIPT, "op/linalg.pinv.hermitian/complex64", "--sample=3"]
    done = subprocess.run([*command, "--most=4"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the same to the bit" in done.stdout


@torch.library.custom_op("unchanged::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.mH


@torch.library.custom_op("unchanged::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return x.conj().imag + 1


@torch.library.custom_op("unchanged::ruled", mutates_args=())
def ruled(x: torch.Tensor) -> torch.Tensor:
    return x @ x


ruled.register_autocast("cpu", torch.float32)
ruled.register_autocast("cuda", torch.float32)


def assert_unchanged(function, x):
    expected = function(x)
    with checked():
        found = function(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("function", [torch.linalg.pinv, gram, negated])
def test_lazy_views_inside_a_kernel_keep_their_sign(function, device):
    assert_unchanged(function, torch.randn(4, 4, dtype=torch.complex64, device=device))


def bilinear(x):
    return F.bilinear(x, x, x.expand(3, 4, 4))


def grid(x):
    return F.affine_grid(x[None, :2, :3], [1, 1, 3, 3], align_corners=False)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("function", [gram, ruled, bilinear, grid, torch.pinverse])
def test_autocast_reaches_into_a_kernel_as_it_does_unwatched(function, enabled, device):
    with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
        assert_unchanged(function, torch.randn(4, 4, device=device))


def test_a_subclass_sees_no_call_that_it_would_not_see_unwatched(device):
    seen = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(getattr(func, "__name__", "").partition(".")[0])
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    x = torch.ones(2, 2, device=device, requires_grad=True)
    with checked():
        (x * torch.ones_like(x).as_subclass(Spy)).sum().backward()
    assert seen.count("mul") == 1
