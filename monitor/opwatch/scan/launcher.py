"""Starts the scans of one GPU, and remembers which row of results belongs to which tensor."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.gpu.readout import Readout
from opwatch.gpu.slots import Slots
from opwatch.scan import layout
from opwatch.scan.kernels import DENSE, JOBS, MAX_ENTRIES, STRIDED, THREADS, Strided, fitting_size
from opwatch.scan.layout import COMPLEX, layout_of

#: A tensor from `Scanner.readable`, and what its tally is to be returned with.
Request = tuple[Tensor, Any]
#: Rows of results, with the token and the number of samples of each.
Collected = tuple[Readout, list[Any], list[int]]

_SIZES = {entries: fitting_size(entries) for entries in range(1, MAX_ENTRIES + 1)}


class _SingleJob(NamedTuple):
    """The launch for one real tensor, complete but for its addresses."""

    launch: Callable[[int], None]
    header: Any
    entry: Any  # the part of the job that has the tensor's `address`
    blocks: int


class ScanLauncher:
    """Every row that is taken from `slots` has a token, in the same order.

    Jobs are used again, so they are filled and launched under the lock. An `alarm` is the address
    of one, or 0.
    """

    def __init__(self, device: int, slots: Slots) -> None:
        self._device, self._slots, self._most_blocks = device, slots, layout.most_blocks(device)
        self._tokens: list[Any] = []
        self._samples: list[int] = []
        job = JOBS[MAX_ENTRIES]()
        # Each access to a nested struct would make a new view of it.
        self._header, self._entries = job.header, list(job.entry)
        self._launches = {
            size: DENSE[size].bound(device, THREADS, kind.from_buffer(job))
            for size, kind in JOBS.items()
        }
        self._single_job = lru_cache(maxsize=4096)(self._make_single_job)
        self._lock = threading.Lock()  # Backward runs on several threads.

    def start_one(self, tensor: Tensor, token: Any, samples: int, alarm: int) -> bool:
        """What most ops need, in half the time of `start`. False if the tensor needs that."""
        single = self._single_job(tensor.dtype, tensor.shape, tensor.stride(), samples)
        if single is None or tensor.is_neg():
            return False
        launch, header, entry, blocks = single
        with self._lock:
            header.slots, header.alarm, entry.address = self._slots.take(), alarm, tensor.data_ptr()
            self._tokens.append(token)
            self._samples.append(samples)
            launch(blocks)
        return True

    def start(
        self, requests: Sequence[Request], samples: int, alarm: int, keep: bool
    ) -> list[Request]:
        """Returns the requests that remain: those of other GPUs, and copies of unreadable ones.

        Without `keep`, only the alarm shows the result, and each token is the kinds to tolerate.
        """
        remaining: list[Request] = []
        tokens: list[Any] = []
        blocks, most, entries = 0, self._most_blocks, self._entries
        with self._lock:
            self._header.alarm, self._header.samples = alarm, samples
            for tensor, token in requests:
                memory = layout_of(tensor.dtype, tensor.shape, tensor.stride())
                count, code, tiles, dense, swap, inner, strided = memory
                if not keep or tensor.is_neg() or (code & COMPLEX and tensor.is_conj()):
                    code |= _flags(tensor, 0 if keep else token)
                if tensor.get_device() != self._device:
                    remaining.append((tensor, token))
                elif dense:
                    blocks += tiles if tiles < most else most
                    entry = entries[len(tokens)]
                    entry.address, entry.count, entry.code = tensor.data_ptr(), count, code
                    entry.swap, entry.last_block = swap, blocks
                    if swap:  # Otherwise the kernel does not read `inner`.
                        entry.inner = inner
                    tokens.append(token)
                    if entry is entries[-1]:
                        self._launch_dense(tokens, samples, blocks, keep)
                        tokens, blocks = [], 0
                elif strided is None:
                    remaining.append((tensor.contiguous(), token))
                else:
                    self._fill_header([token], samples, keep)
                    job = Strided.from_buffer_copy(strided)
                    job.header, job.address, job.code = self._header, tensor.data_ptr(), code
                    STRIDED.launch_struct(self._device, min(tiles, most), THREADS, job)
            if tokens:
                self._launch_dense(tokens, samples, blocks, keep)
        return remaining

    def collect(self) -> Collected | None:
        with self._lock:
            if not self._tokens:
                return None
            collected = self._slots.collect(), self._tokens, self._samples
            self._tokens, self._samples = [], []
            return collected

    def _make_single_job(
        self, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], samples: int
    ) -> _SingleJob | None:
        memory = layout_of(dtype, shape, strides)
        if memory.code & COMPLEX or not (memory.dense or memory.strided):
            return None
        blocks = min(memory.tiles, self._most_blocks)
        if memory.dense:
            kernel, job = DENSE[1], JOBS[1]()
            [entry] = job.entry
            entry.count, entry.code, entry.last_block = memory.elements, memory.code, blocks
            entry.swap, entry.inner = memory.swap, memory.inner
        else:
            kernel, job = STRIDED, Strided.from_buffer_copy(memory.strided)
            entry = job
        job.header.samples, job.header.entries = samples, 1
        return _SingleJob(kernel.bound(self._device, THREADS, job), job.header, entry, blocks)

    def _launch_dense(self, tokens: list[Any], samples: int, blocks: int, keep: bool) -> None:
        self._fill_header(tokens, samples, keep)
        self._launches[_SIZES[len(tokens)]](blocks)

    def _fill_header(self, tokens: list[Any], samples: int, keep: bool) -> None:
        self._header.entries = len(tokens)
        self._header.slots = self._slots.take(len(tokens)) if keep else None
        if keep:
            self._tokens += tokens
            self._samples += [samples] * len(tokens)


def _flags(tensor: Tensor, tolerated: int) -> int:
    negated = tensor.is_neg()
    return (
        tolerated << layout.TOLERATED_SHIFT
        | negated * layout.NEGATE_REAL
        | (negated != tensor.is_conj()) * layout.NEGATE_IMAGINARY
    )
