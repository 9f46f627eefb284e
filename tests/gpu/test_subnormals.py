import pytest
import torch

from opwatch.gpu.kernel import Kernel

DOUBLE = 'extern "C" __global__ void twice(float* x) { x[0] *= 2.0f; }'


@pytest.mark.gpu
def test_kernels_do_not_flush_subnormals_to_zero():
    x = torch.tensor([2.0**-140], device="cuda")
    Kernel(DOUBLE, "twice")(x.device, 1, 1, x)
    assert x.item() == 2.0**-139
