"""Scans tensors for non-finite values on their own device and stream, without waiting."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.gpu.kernel import Kernel, import_cupy
from opwatch.gpu.readout import Readout
from opwatch.gpu.slots import Slots
from opwatch.scan import layout
from opwatch.scan.alarm import Alarm
from opwatch.scan.layout import COMPLEX, ENTRY_WORDS, FORMATS, MAX_ENTRIES, THREADS, layout_of
from opwatch.scan.reference import tally_of
from opwatch.scan.tally import SLOT_WORDS, Tally
from opwatch.scan.watchlist import Watchlist

_SOURCE = resources.files(__package__).joinpath("nonfinite.cu").read_text(encoding="utf-8")
_STRIDED = Kernel(_SOURCE, "strided")
_DENSE = {size: Kernel(_SOURCE, f"dense_{size}") for size in (1, 2, 5, MAX_ENTRIES)}
_ONE = _DENSE[1]
# For each number of entries, the smallest kernel that takes them and the words that fill it up.
_FITTING = {
    count: (_DENSE[size], [0] * (ENTRY_WORDS * (size - count)))
    for size in reversed(_DENSE)
    for count in range(1, size + 1)
}
_PLAIN = (Tensor, nn.Parameter)

#: A tensor from `Scanner.readable`, and what its tally is to be returned with.
Request = tuple[Tensor, Any]


class ScanResults:
    """The tallies of one `Scanner.collect()`, on their way to the host."""

    def __init__(self, parts: list[tuple[Readout, list[Any], list[int]]]) -> None:
        self._parts = parts

    def ready(self) -> bool:
        return all(readout.ready() for readout, _, _ in self._parts)

    def wait(self) -> Iterator[tuple[Any, Tally]]:
        """The token and tally of each tensor that was not all finite."""
        for readout, tokens, samples in self._parts:
            rows = readout.wait()
            with _torch.no_dispatch(), _torch.no_transforms():
                words = rows.numpy()
            for at in words[:, 4].nonzero()[0].tolist():
                yield tokens[at], Tally.from_slot(words[at].tolist(), samples[at])


class _Lane:
    """The launches on one GPU."""

    def __init__(self, device: int, slots: Slots) -> None:
        self.device, self.slots = device, slots
        self.blocks = layout.most_blocks(device)
        self.tokens: list[Any] = []
        self.samples: list[int] = []
        self.lock = threading.Lock()  # backward runs on several threads

    def reserve(self, tokens: list[Any], samples: int) -> int:
        with self.lock:
            self.tokens += tokens
            self.samples += [samples] * len(tokens)
            return self.slots.take(len(tokens))

    def launch(self, words: list[int], tokens: list[Any], keep: bool) -> None:
        """`words` are a `Job` with an entry for each token."""
        count = words[3] = len(tokens)
        kernel, padding = _FITTING[count]
        if keep:
            words[0] = self.reserve(tokens, words[2])
        kernel.launch(self.device, words[-1], THREADS, words + padding)


class Scanner:
    """`slots` is `Context.slots`."""

    def __init__(self, slots: Callable[[torch.device, int], Slots]) -> None:
        self._slots = slots
        self._lanes: dict[int, _Lane] = {}
        self._watchlists: dict[Alarm, Watchlist] = defaultdict(Watchlist)

    @staticmethod
    def readable(tensor: Tensor) -> Tensor | None:
        """The plain tensor of this rank's values, if they can be non-finite."""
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
        """Only raise `alarm`, for any tensors. Each may hold the `Tally.kinds` in `tolerated`."""
        watchlist = self._watchlists[alarm]
        try:
            plain = set(map(type, tensors)).issubset(_PLAIN)
            addresses = watchlist.addresses(tensors, tolerated) if plain else None
        except RuntimeError:  # some are sparse or nested
            addresses = None
        if addresses is None:
            stored = zip(map(self.readable, tensors), tolerated, strict=True)
            pairs = [(tensor, kinds) for tensor, kinds in stored if tensor is not None]
            tensors, tolerated = [t for t, _ in pairs], [kinds for _, kinds in pairs]
            addresses = watchlist.addresses(tensors, tolerated)
        for device, positions, entries in watchlist.launches:
            entries[::ENTRY_WORDS] = map(addresses.__getitem__, positions)
            lane = self._lanes.get(device) or self._open(device)
            lane.launch([0, alarm.address(device), 0, 0, *entries], positions, keep=False)
        for at in watchlist.others:
            if tensors[at].is_cuda:
                self._start([(tensors[at], tolerated[at])], 0, alarm, keep=False)
            elif not alarm.on_host and (tally := tally_of(tensors[at])):
                alarm.on_host = bool(tally.kinds & ~tolerated[at])

    def collect(self) -> ScanResults:
        parts = []
        for lane in self._lanes.values():
            with lane.lock:
                if lane.tokens:
                    parts.append((lane.slots.collect(), lane.tokens, lane.samples))
                    lane.tokens, lane.samples = [], []
        return ScanResults(parts)

    def count(self, tensors: Sequence[Tensor], samples: int = 0) -> list[Tally | None]:
        """Scan any tensors and wait. Not for a scanner whose results are collected later."""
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
        """Scan CUDA tensors for the next `collect`, cutting first dimensions into `samples`."""
        if requests and (len(requests) > 1 or not self._start_alone(*requests[0], samples, alarm)):
            self._start(requests, samples, alarm, keep=True)

    def _start(
        self, requests: Sequence[Request], samples: int, alarm: Alarm | None, keep: bool
    ) -> None:
        """Without `keep`, only `alarm` shows the result. Each token is the kinds to tolerate."""
        first = requests[0][0]
        device = first.get_device()
        lane = self._lanes.get(device) or self._open(device)
        words = [0, 0 if alarm is None else alarm.address(device), samples, 0]
        tokens: list[Any] = []
        blocks, most = 0, lane.blocks
        for tensor, token in requests:
            entry, dense, tiles = layout_of(tensor.dtype, tensor.shape, tensor.stride())
            if not entry or (tensor is not first and tensor.get_device() != device):
                alone = tensor if entry else tensor.contiguous()
                self._start([(alone, token)], samples, alarm, keep)
                continue
            if not keep or tensor.is_neg() or (entry[1] & COMPLEX and tensor.is_conj()):
                entry = (entry[0], entry[1] | _flags(tensor, 0 if keep else token), *entry[2:])
            if not dense:
                slot = lane.reserve([token], samples) if keep else 0
                job = (slot, words[1], samples, 1, tensor.data_ptr(), *entry)
                _STRIDED.launch(device, min(tiles, most), THREADS, job)
                continue
            blocks += tiles if tiles < most else most
            count, code, swap, inner = entry
            words += tensor.data_ptr(), count, code, swap, inner, blocks
            tokens.append(token)
            if len(tokens) == MAX_ENTRIES:
                lane.launch(words, tokens, keep)
                words, tokens, blocks = words[:4], [], 0
        if tokens:
            lane.launch(words, tokens, keep)

    def _start_alone(self, tensor: Tensor, token: Any, samples: int, alarm: Alarm | None) -> bool:
        """What most ops need, in half the time. False if the tensor needs more care."""
        entry, dense, tiles = layout_of(tensor.dtype, tensor.shape, tensor.stride())
        lane = self._lanes.get(device := tensor.get_device())
        if lane is None or not dense or entry[1] & COMPLEX or tensor.is_neg():
            return False
        with lane.lock:
            lane.tokens.append(token)
            lane.samples.append(samples)
            slot = lane.slots.take()
        flag = 0 if alarm is None else alarm.address(device)
        blocks = tiles if tiles < lane.blocks else lane.blocks
        job = slot, flag, samples, 1, tensor.data_ptr(), *entry, blocks
        _ONE.launch(device, blocks, THREADS, job)
        return True

    def _open(self, device: int) -> _Lane:
        import_cupy()
        lane = _Lane(device, self._slots(torch.device("cuda", device), SLOT_WORDS))
        return self._lanes.setdefault(device, lane)


def _flags(tensor: Tensor, tolerated: int) -> int:
    negated = tensor.is_neg()
    return (
        tolerated << layout.TOLERATED_SHIFT
        | negated * layout.NEGATE_REAL
        | (negated != tensor.is_conj()) * layout.NEGATE_IMAGINARY
    )
