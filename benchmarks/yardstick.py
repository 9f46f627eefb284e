"""About the least that a check of every op can cost in Python, to hold `every_op` against.

It scans outputs for one shared flag and notes which storages each op touched. It finds no module
or line, looks at no input, and knows nothing of foreach ops or of the tensors that ops overwrite.
"""

from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from timing import now
from torch.utils._python_dispatch import TorchDispatchMode

SOURCE = r"""
extern "C" __global__ void scan(const uint4* data, long long vectors, unsigned exponents,
                                unsigned* flag) {
  const unsigned carry = exponents & ~(exponents << 1), signs = exponents + carry;
  unsigned seen = 0;
#pragma unroll 4
  for (long long at = blockIdx.x * 256ll + threadIdx.x; at < vectors; at += gridDim.x * 256ll) {
    const uint4 v = __ldg(data + at);
    seen |= ((v.x & exponents) + carry) | ((v.y & exponents) + carry) |
            ((v.z & exponents) + carry) | ((v.w & exponents) + carry);
  }
  if (seen & signs) *flag = 1;
}
"""
EXPONENTS = {torch.float32: np.uint32(0x7F800000), torch.bfloat16: np.uint32(0x7F807F80)}
#: Recorded, and not scanned.
COPIES = {
    *("_to_copy", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy_", "embedding", "fill_"),
    *("max_pool2d_with_indices", "neg", "ones_like", "relu", "relu_", "select_backward"),
    *("slice_backward", "threshold_backward", "zero_", "zeros", "zeros_like"),
}
IGNORE, RECORD, SCAN = range(3)
_treatments = {}


@cache
def kernel_and_flag():
    import cupy

    return cupy.RawKernel(SOURCE, "scan").kernel, torch.zeros(1, dtype=torch.int32, device="cuda")


def treatment_of(func):
    name = func._opname
    return IGNORE if func.is_view or "empty" in name else RECORD if name in COPIES else SCAN


class Yardstick(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tape = []
        if torch.cuda.is_available():
            self.kernel, flag = kernel_and_flag()
            self.flag = flag.data_ptr()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func._op(*args, **kwargs) if kwargs else func._op(*args)
        if (treatment := _treatments.get(id(func))) is None:
            treatment = _treatments[id(func)] = treatment_of(func)
        if treatment:
            inputs = [each.untyped_storage()._cdata for each in args if type(each) is torch.Tensor]
            for output in result if isinstance(result, (tuple, list)) else (result,):
                if type(output) is torch.Tensor and output.dtype in EXPONENTS:
                    storage = output.untyped_storage()
                    self.tape.append((func, inputs, storage._cdata, output.shape))
                    if treatment == SCAN and output.is_cuda and output.nbytes <= storage.nbytes():
                        self.scan(output)
        return result

    def scan(self, tensor):
        address, vectors = tensor.data_ptr(), tensor.nbytes // 16
        if vectors and not address % 16:
            blocks = min(-(-vectors // 1024), 2112)
            self.kernel((blocks,), (256,), (address, vectors, EXPONENTS[tensor.dtype], self.flag))


@contextmanager
def yardstick(workload):
    """Each step gets a new tape, and ends with one wait."""
    plain = workload.step

    def step(batch):
        with Yardstick():
            plain(batch)
        now()

    workload.step = step
    try:
        yield
    finally:
        del workload.step
