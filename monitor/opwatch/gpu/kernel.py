"""Compile a CUDA kernel with CuPy and launch it on PyTorch's current stream."""

from __future__ import annotations

import struct
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import addressof, c_int64, sizeof
from functools import cache
from typing import Any

import torch

from opwatch import _torch
from opwatch.errors import Unsupported
from opwatch.gpu.structs import layout_checks

# No fused multiply-add, so that a kernel rounds as its PyTorch reference does.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*
_POINTER_AT, _SIZE_AT = 1, 5

#: For each source, the `layout_checks` of all its kernels, so that one compilation serves them all.
checks: defaultdict[str, dict[str, None]] = defaultdict(dict)


def _launch_options() -> tuple[array[int], int]:
    """The `extra` argument of cuLaunchKernel, then the size that it points to; and its address."""
    words = array("q", [_BUFFER_POINTER, 0, _BUFFER_SIZE, 0, _END, 0])
    address = words.buffer_info()[0]
    words[3] = address + 8 * _SIZE_AT
    return words, address


class _LaunchOptions(threading.local):
    def __init__(self) -> None:
        self.words_and_address = _launch_options()


_options = _LaunchOptions()


def import_cupy() -> Any:
    """CuPy, or an error that names the extra to install."""
    if torch.version.hip:
        raise Unsupported("opwatch does not support ROCm: its kernels are written for CUDA")
    try:
        import cupy
    except ImportError as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise Unsupported(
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
    """An `extern "C"` CUDA kernel, compiled at its first launch and run on the current stream.

    Each parameter is a pointer, a `long long`, a `double`, or a struct of those. `parameters` is a
    `cuda_struct` of them all, whose layout is checked when the kernel is compiled.
    """

    def __init__(self, source: str, name: str, parameters: Any = None) -> None:
        self._source, self._name, self._parameters = source, name, parameters
        if parameters is not None:
            checks[source] |= dict.fromkeys(layout_checks(name, parameters))
        self._loaded: dict[int, tuple[Any, int, int, Any]] = {}

    def __call__(
        self,
        device: torch.device,
        blocks: int,
        threads: int,
        *args: torch.Tensor | int | float | None,
    ) -> None:
        """Launch on a device that has an index. A tensor passes its address."""
        self.launch(device.index, blocks, threads, [_word(arg) for arg in args])

    def launch(self, index: int, blocks: int, threads: int, words: Sequence[int]) -> None:
        """Launch with a device's index, and every parameter as a signed 64-bit integer."""
        parameters = (c_int64 * len(words)).from_buffer(array("q", words))
        self.launch_struct(index, blocks, threads, parameters)

    def launch_struct(self, index: int, blocks: int, threads: int, parameters: Any) -> None:
        """Launch with an instance of the declared struct, which you may change again at once.

        This is the cheapest launch, and the only one that a kernel with `parameters` takes.
        """
        if type(parameters) is not self._parameters and self._parameters is not None:
            raise TypeError(f"the kernel {self._name} takes only the struct that it was made with")
        driver, context, function, _ = self._loaded.get(index) or self._load(index)
        options, extra = _options.words_and_address
        options[_POINTER_AT], options[_SIZE_AT] = addressof(parameters), sizeof(parameters)
        stream = _torch.raw_stream(index)
        # The thread may be on another device, or be one of autograd's with no context yet.
        previous = driver.ctxGetCurrent()
        if previous != context:
            driver.ctxSetCurrent(context)
        try:
            driver.launchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, 0, extra)
        finally:
            if previous and previous != context:
                driver.ctxSetCurrent(previous)

    def bound(self, index: int, threads: int, parameters: Any) -> Callable[[int], None]:
        """`launch_struct` of a struct that is filled again and again, given the blocks alone."""
        driver, context, function, _ = self._loaded.get(index) or self._load(index)
        options = _launch_options()
        words, _ = options
        words[_POINTER_AT], words[_SIZE_AT] = addressof(parameters), sizeof(parameters)
        current, start, stream = driver.ctxGetCurrent, driver.launchKernel, _torch.raw_stream

        def launch(blocks: int) -> None:
            if current() == context:
                start(function, blocks, 1, 1, threads, 1, 1, 0, stream(index), 0, options[1])
            else:
                self.launch_struct(index, blocks, threads, parameters)

        return launch

    def is_loaded(self, index: int) -> bool:
        return index in self._loaded

    def _load(self, device: int) -> tuple[Any, int, int, Any]:
        cupy = import_cupy()
        with cupy.cuda.Device(device):
            cupy.cuda.runtime.setDevice(device)  # binds the primary context to this thread
            source = "\n".join([self._source, *checks.get(self._source, ())])
            function = _module(source, device).get_function(self._name)
            context = cupy.cuda.driver.ctxGetCurrent()
        self._loaded[device] = cupy.cuda.driver, context, function.ptr, function
        return self._loaded[device]


def _word(arg: torch.Tensor | int | float | None) -> int:
    if isinstance(arg, torch.Tensor):
        return arg.data_ptr()
    if isinstance(arg, float):
        return int(_WORD.unpack(_DOUBLE.pack(arg))[0])
    return arg or 0
