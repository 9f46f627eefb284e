"""Rows of device memory that kernels write and the host reads in one copy."""

from __future__ import annotations

import threading

import torch

from opwatch import _torch
from opwatch.gpu.budget import Budget
from opwatch.gpu.readout import Readout

PAGE_BYTES = 1 << 18


class Slots:
    """Zeroed rows of `width` 64-bit words on one GPU, which the host reads in one copy."""

    # Rows come from pages, which are used again once they are copied and zeroed. Every stream that
    # takes a row first waits for the latest zeroing, and `collect` waits for all those streams.

    def __init__(self, device: torch.device, width: int, budget: Budget) -> None:
        #: The GPU.
        self.device, self._width, self._budget = device, width, budget
        self._index, self._row_bytes = device.index, 8 * width
        self._spare: list[torch.Tensor] = []
        self._full: list[tuple[torch.Tensor, int]] = []  # each with its count of taken rows
        self._page: torch.Tensor | None = None
        self._address = self._used = self._capacity = 0
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._zeroed: torch.cuda.Event | None = None
        self._lock = threading.Lock()

    def take(self, count: int = 1) -> int:
        """The address of `count` adjacent rows, for a kernel on the current stream to write."""
        with self._lock:
            if self._used + count > self._capacity:
                self._turn_page(count)
            handle = _torch.raw_stream(self._index)
            if handle not in self._streams:
                stream = self._streams[handle] = torch.cuda.current_stream(self.device)
                if self._zeroed is not None:
                    stream.wait_event(self._zeroed)
            address = self._address + self._used * self._row_bytes
            self._used += count
            return address

    def collect(self) -> Readout:
        """Return a `Readout` of the rows taken since the last call, in order. It never waits."""
        with self._lock, _torch.no_dispatch():
            self._close_page()
            pages, self._full = self._full, []
            total = sum(used for _, used in pages)
            rows = torch.empty(
                (total, self._width), dtype=torch.int64, device="cpu", pin_memory=True
            )
            if not pages:
                return Readout(rows)
            current = torch.cuda.current_stream(self.device)
            for stream in self._streams.values():
                if stream != current:
                    current.wait_stream(stream)
            at = 0
            for page, used in pages:
                rows[at : at + used].copy_(page[:used], non_blocking=True)
                page[:used].zero_()
                at += used
                self._spare.append(page)
            self._mark_zeroed(current)
            self._streams = {current.cuda_stream: current}
            return Readout(rows, self._zeroed)

    def _close_page(self) -> None:
        if self._page is not None:
            self._full.append((self._page, self._used))
        self._page, self._used, self._capacity = None, 0, 0

    def _turn_page(self, count: int) -> None:
        self._close_page()
        fitting = next((i for i, page in enumerate(self._spare) if page.shape[0] >= count), None)
        self._page = self._new_page(count) if fitting is None else self._spare.pop(fitting)
        self._address, self._capacity = self._page.data_ptr(), self._page.shape[0]

    def _new_page(self, count: int) -> torch.Tensor:
        shape = (max(count, PAGE_BYTES // self._row_bytes), self._width)
        # A page outlives the dispatch, transform or inference mode in which it is first needed.
        with _torch.no_dispatch(), _torch.no_transforms(), torch.inference_mode(False):
            page = self._budget.empty(shape, torch.int64, self.device, "a page of results").zero_()
        current = torch.cuda.current_stream(self.device)
        if self._zeroed is not None:
            current.wait_event(self._zeroed)
        zeroed = self._mark_zeroed(current)
        for stream in self._streams.values():
            stream.wait_event(zeroed)
        return page

    def _mark_zeroed(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        self._zeroed = torch.cuda.Event()
        self._zeroed.record(stream)
        return self._zeroed
