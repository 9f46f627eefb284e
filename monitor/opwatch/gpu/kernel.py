"""Compile a CUDA kernel with CuPy and launch it on PyTorch's current stream."""

from __future__ import annotations

import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from opwatch import _torch
from opwatch.errors import OpwatchError

# No fused multiply-add, so that a kernel rounds as its PyTorch reference does.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*
_SIZE_AT, _WORDS_AT, _MOST_BYTES = 40, 48, 32_768


class _Parameters(threading.local):
    """Where a thread writes a launch's parameters. The driver copies them before it returns."""

    def __init__(self) -> None:
        memory = array("q", bytes(_WORDS_AT + _MOST_BYTES))
        start = memory.buffer_info()[0]
        header = _BUFFER_POINTER, start + _WORDS_AT, _BUFFER_SIZE, start + _SIZE_AT, _END
        memory[:5] = array("q", header)
        self.place = memory, start


_parameters = _Parameters()


@cache
def _writer(words: int) -> Callable[..., None]:
    return struct.Struct(f"{1 + words}q").pack_into


def import_cupy() -> Any:
    """CuPy, or an error that names the extra to install."""
    if torch.version.hip:
        raise OpwatchError("opwatch does not support ROCm: its kernels are written for CUDA")
    try:
        import cupy
    except ImportError as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise OpwatchError(
            f"opwatch needs CuPy to read CUDA tensors: pip install 'opwatch[cuda{major}]' ({error})"
        ) from None
    return cupy


@cache
def _module(source: str, device: int) -> Any:
    cupy = import_cupy()
    with cupy.cuda.Device(device):
        # Not `RawModule`: it always adds -ftz=true, which reads a subnormal float32 as zero.
        binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS)
        module = cupy.cuda.Module()
        module.load(binary)
    return module


class Kernel:
    """An `extern "C"` kernel, compiled for each device at its first launch there.

    Every parameter is 8 bytes wide: a pointer, a `long long`, a `double`, or a struct of those.
    """

    def __init__(self, source: str, name: str) -> None:
        self._source, self._name = source, name
        self._loaded: dict[int, tuple[Any, int, int, Any]] = {}

    def __call__(
        self,
        device: torch.device,
        blocks: int,
        threads: int,
        *args: torch.Tensor | int | float | None,
    ) -> None:
        """Launch without waiting. A tensor passes its address, and a float passes a `double`."""
        self.launch(device.index, blocks, threads, [_word(arg) for arg in args])

    def launch(self, index: int, blocks: int, threads: int, words: Sequence[int]) -> None:
        """The same, for hot paths: `words` are the parameters as signed 64-bit integers."""
        driver, context, function, _ = self._loaded.get(index) or self._load(index)
        memory, address = _parameters.place
        _writer(len(words))(memory, _SIZE_AT, 8 * len(words), *words)
        stream = _torch.raw_stream(index)
        # The thread may be on another device, or be one of autograd's with no context yet.
        previous = driver.ctxGetCurrent()
        if previous != context:
            driver.ctxSetCurrent(context)
        try:
            driver.launchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, 0, address)
        finally:
            if previous and previous != context:
                driver.ctxSetCurrent(previous)

    def _load(self, device: int) -> tuple[Any, int, int, Any]:
        cupy = import_cupy()
        with cupy.cuda.Device(device):
            cupy.cuda.runtime.setDevice(device)  # binds the primary context to this thread
            function = _module(self._source, device).get_function(self._name)
            context = cupy.cuda.driver.ctxGetCurrent()
        self._loaded[device] = cupy.cuda.driver, context, function.ptr, function
        return self._loaded[device]


def _word(arg: torch.Tensor | int | float | None) -> int:
    if isinstance(arg, torch.Tensor):
        return arg.data_ptr()
    if isinstance(arg, float):
        return int(_WORD.unpack(_DOUBLE.pack(arg))[0])
    return arg or 0
