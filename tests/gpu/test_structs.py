"""A kernel takes its declared struct, and does not compile if CUDA declares another."""

from ctypes import c_double, c_int64, c_void_p

import pytest
import torch

from opwatch.plugin import Kernel, cuda_struct

SOURCE = """
struct Job { double* out; long long at; double value; };
extern "C" __global__ void put(const Job job) { job.out[job.at] = job.value; }
"""
Job = cuda_struct("Job", out=c_void_p, at=c_int64, value=c_double)


def test_a_misspelt_field_or_another_struct_is_refused():
    with pytest.raises(AttributeError, match="valeu"):
        Job(valeu=1.0)
    with pytest.raises(TypeError, match="put"):
        Kernel(SOURCE, "put", Job).launch_struct(0, 1, 1, cuda_struct("Job", out=c_void_p)())


@pytest.mark.gpu
def test_a_struct_may_change_as_soon_as_it_is_launched():
    out = torch.zeros(50, dtype=torch.float64, device="cuda")
    kernel, job = Kernel(SOURCE, "put", Job), Job(out=out.data_ptr())
    for at in range(50):
        job.at, job.value = at, at / 2
        kernel.launch_struct(0, 1, 1, job)
    assert out.tolist() == [at / 2 for at in range(50)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (cuda_struct("Job", out=c_void_p, value=c_double, at=c_int64), "Job.value"),
        (cuda_struct("", out=c_void_p, at=c_int64), "the size of put"),
    ],
)
def test_a_wrong_declaration_does_not_compile(wrong, words):
    torch.zeros(1, device="cuda")
    with pytest.raises(Exception, match=f"{words} differs in Python"):
        Kernel(f"{SOURCE}// {words}", "put", wrong).launch_struct(0, 1, 1, wrong())
