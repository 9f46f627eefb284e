"""The kernels of nonfinite.cu, and the structs that they take."""

from __future__ import annotations

from ctypes import c_uint64, c_void_p
from importlib import resources

from opwatch.gpu.kernel import Kernel
from opwatch.gpu.structs import cuda_struct

THREADS = 256
MAX_DIMS, MAX_ENTRIES = 16, 80

Header = cuda_struct("Header", slots=c_void_p, alarm=c_void_p, samples=c_uint64, entries=c_uint64)
Entry = cuda_struct(
    "Entry",
    address=c_uint64,
    count=c_uint64,
    code=c_uint64,
    swap=c_uint64,
    inner=c_uint64,
    last_block=c_uint64,
)
Strided = cuda_struct(
    "Strided",
    header=Header,
    address=c_uint64,
    count=c_uint64,
    code=c_uint64,
    dims=c_uint64,
    size=c_uint64 * MAX_DIMS,
    stride=c_uint64 * MAX_DIMS,
)
#: By the number of entries. Each is the start of the next, so all can share one piece of memory.
JOBS = {n: cuda_struct(f"Job<{n}>", header=Header, entry=Entry * n) for n in (1, 2, 5, MAX_ENTRIES)}

_SOURCE = resources.files(__package__).joinpath("nonfinite.cu").read_text(encoding="utf-8")
STRIDED = Kernel(_SOURCE, "strided", Strided)
DENSE = {size: Kernel(_SOURCE, f"dense_{size}", job) for size, job in JOBS.items()}


def fitting_size(entries: int) -> int:
    """The smallest job that holds them, since a launch copies all of its parameters."""
    return min(size for size in JOBS if size >= entries)
