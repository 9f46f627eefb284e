"""Scans tensors for non-finite values on their own device and stream, without waiting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.gpu.kernel import import_cupy
from opwatch.gpu.slots import Slots
from opwatch.scan.alarm import Alarm
from opwatch.scan.launcher import Collected, Request, ScanLauncher
from opwatch.scan.layout import FORMATS
from opwatch.scan.reference import finite_norms, tally_of
from opwatch.scan.table import TensorTable
from opwatch.scan.tally import FIRST_LOWEST, SLOT_WORDS, Tally

_PLAIN = (Tensor, nn.Parameter)
_FEW = 5  # so many fit in a launch's own parameters, and need no table


class ScanResults:
    """The tallies of one `Scanner.collect()`, on their way to the host."""

    def __init__(self, parts: list[Collected]) -> None:
        self._parts = parts

    def ready(self) -> bool:
        """Whether `wait` would return at once."""
        return all(readout.ready() for readout, _, _ in self._parts)

    def wait(self) -> Iterator[tuple[Any, Tally]]:
        """The token and tally of each tensor that was not all finite."""
        for readout, tokens, samples in self._parts:
            rows = readout.wait()
            with _torch.no_dispatch(), _torch.no_transforms():
                words = rows.numpy()
            for at in words[:, FIRST_LOWEST].nonzero()[0].tolist():
                yield tokens[at], Tally.from_slot(words[at].tolist(), samples[at])


class Scanner:
    """Scans tensors for NaN and infinity. Make one as `Scanner(context.slots)`.

    A `samples` argument cuts first dimensions into that many parts, to tell which are bad.
    """

    def __init__(self, slots: Callable[[torch.device, int], Slots]) -> None:
        self._slots = slots
        self._launchers: dict[int, ScanLauncher] = {}
        self._tables: dict[Alarm, TensorTable] = defaultdict(TensorTable)

    @staticmethod
    def readable(tensor: Tensor) -> Tensor | None:
        """The plain tensor of this rank's values, or None if they cannot be non-finite."""
        if tensor.dtype not in FORMATS:
            return None
        try:
            if type(tensor) in _PLAIN and tensor.data_ptr() and not tensor.is_nested:
                return tensor
        except RuntimeError:  # it has no storage of its own
            pass
        stored = _torch.stored_values(tensor)
        usable = stored is not None and stored.dtype in FORMATS and stored.data_ptr()
        return stored if usable else None

    #: The tally of a readable tensor that is not on a CUDA device, or None if it is all finite.
    on_host = staticmethod(tally_of)

    def watch(self, tensors: Sequence[Tensor], tolerated: Sequence[int], alarm: Alarm) -> None:
        """Raise `alarm` if a tensor holds more than its `Tally.kinds` in `tolerated`. No wait."""
        if len(tensors) > _FEW:
            tensors, on_gpus, others = self._tables[alarm].plan(tensors, tolerated)
            for rows in on_gpus:
                rows.add_squares(None, alarm.address(rows.device))
        else:
            readable = list(map(self.readable, tensors))
            others = [at for at, each in enumerate(readable) if each is not None]
            tensors = readable  # type: ignore[assignment]
        self._start(
            [(tensors[at], tolerated[at]) for at in others if tensors[at].is_cuda],
            0,
            alarm,
            keep=False,
        )
        on_host = [at for at in others if not tensors[at].is_cuda]
        if len(on_host) > _FEW and finite_norms([tensors[at] for at in on_host]) is not None:
            return
        for at in (at for at in on_host if not alarm.on_host):
            if tally := tally_of(tensors[at]):
                alarm.on_host = bool(tally.kinds & ~tolerated[at])

    def collect(self) -> ScanResults:
        """The `ScanResults` of all scans that were started."""
        parts = [launcher.collect() for launcher in self._launchers.values()]
        return ScanResults([part for part in parts if part is not None])

    def count(self, tensors: Sequence[Tensor], samples: int = 0) -> list[Tally | None]:
        """Scan and wait for a `Tally` of each tensor, or None. Do not mix this with `start`."""
        found: list[Tally | None] = [None] * len(tensors)
        requests = []
        with _torch.no_dispatch():
            for at, tensor in enumerate(map(self.readable, tensors)):
                if tensor is not None and tensor.is_cuda:
                    requests.append((tensor, at))
                elif tensor is not None:
                    found[at] = tally_of(tensor, samples)
            self.start(requests, samples)
        for at, tally in self.collect().wait():
            found[at] = tally
        return found

    def start(self, requests: Sequence[Request], samples: int, alarm: Alarm | None = None) -> None:
        """Start scanning readable CUDA tensors, each paired with a token of yours."""
        if len(requests) == 1:
            tensor, token = requests[0]
            launcher = self._launchers.get(device := tensor.get_device()) or self._open(device)
            if launcher.start_one(tensor, token, samples, alarm.address(device) if alarm else 0):
                return
        self._start(requests, samples, alarm, keep=True)

    def _start(
        self, requests: Sequence[Request], samples: int, alarm: Alarm | None, keep: bool
    ) -> None:
        while requests:
            device = requests[0][0].get_device()
            launcher = self._launchers.get(device) or self._open(device)
            address = alarm.address(device) if alarm else 0
            requests = launcher.start(requests, samples, address, keep)

    def _open(self, device: int) -> ScanLauncher:
        import_cupy()
        slots = self._slots(torch.device("cuda", device), SLOT_WORDS)
        return self._launchers.setdefault(device, ScanLauncher(device, slots))
