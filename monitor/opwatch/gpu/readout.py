"""Results on their way from a GPU to the host, and a queue of those that have not been read."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Generic, Protocol, TypeVar

import torch

from opwatch import _torch

T = TypeVar("T")


class Readout:
    """A copy on its way to the host: the CPU tensor `host` is filled at the CUDA event `copied`."""

    def __init__(self, host: torch.Tensor, copied: torch.cuda.Event | None = None) -> None:
        self._host, self._copied = host, copied

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Readout:
        """Start copying `tensor` as it is now. Work that is queued later does not delay it."""
        if not tensor.is_cuda:
            return cls(tensor.clone())
        host = tensor.to("cpu", non_blocking=True)  # PyTorch pins this memory.
        return cls(host, mark(tensor.get_device()))

    @property
    def nbytes(self) -> int:
        """The size of the copy."""
        return self._host.nbytes

    def ready(self) -> bool:
        """Whether `wait` would return at once."""
        if (copied := self._copied) is not None and copied.query():
            self._copied = None
        return self._copied is None

    def wait(self) -> torch.Tensor:
        """Wait for the copy, and return the CPU tensor."""
        if (copied := self._copied) is not None and not self.ready():
            copied.synchronize()
            self._copied = None
        # Only CUDA tensors are moved ahead of the wait.
        return self._host if self._host.is_cpu else self._host.cpu()


def mark(device: int) -> torch.cuda.Event:
    """An event at the end of the GPU's current stream."""
    event = torch.cuda.Event()
    event.record(_stream(device, _torch.raw_stream(device)))
    return event


@lru_cache(maxsize=64)
def _stream(device: int, handle: int) -> torch.cuda.Stream:
    """Asking for the object takes longer than recording on it."""
    return torch.cuda.current_stream(device)


class _Arriving(Protocol):
    def ready(self) -> bool: ...


class ReadoutQueue(Generic[T]):
    """Holds items until their readouts have arrived, and gives them back in order.

    An item that has `limit` others behind it is given back unready, so that its reader waits for
    the GPU and the queue stays bounded.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._entries: deque[tuple[T, tuple[_Arriving, ...]]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: T, *readouts: _Arriving) -> None:
        """Hold `item` until all of `readouts` are ready."""
        self._entries.append((item, readouts))

    def take(self, wait: bool = False) -> Iterator[T]:
        """The oldest items, up to the first that is not ready. With `wait`, all of them."""
        entries = self._entries
        while entries and (
            wait or len(entries) > self._limit or all(each.ready() for each in entries[0][1])
        ):
            yield entries.popleft()[0]
