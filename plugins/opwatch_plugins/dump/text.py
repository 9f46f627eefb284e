"""Paddle's text format."""

from __future__ import annotations

import mmap
import re
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opwatch.plugin import Quota
from opwatch_plugins.dump.gather import as_numpy
from opwatch_plugins.dump.records import Parameter, Samples

_WRITE_BYTES = 1 << 20
_SLICE = 1024  # numbers formatted before the training thread gets the GIL back
# Whatever some reader takes for the end of a field or line.
_BREAKS = re.compile(r"[\\\t\n\r\x0b\x0c\x1c-\x1e\x85\u2028\u2029]")


def escape(text: str) -> str:
    return _BREAKS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def numbers(values: NDArray[Any], simple: bool) -> str:
    """Flat values, joined by commas, or by spaces in simple mode."""
    separator, pieces = " " if simple else ",", []
    for start in range(0, len(values), _SLICE):
        if start:
            time.sleep(0)
        pieces.append(separator.join(_words(values[start : start + _SLICE], simple)))
    return separator.join(pieces)


def _words(values: NDArray[Any], simple: bool) -> list[str]:
    if values.dtype == np.int64:
        values = values.view(np.uint64)  # Paddle's feature ids are unsigned
    items = values.tolist()
    if values.dtype.kind in "iub":
        return [f"{item:d}" for item in items]
    if values.dtype.kind != "f":
        return [escape(str(item)) for item in items]
    if not simple:
        words = [f"{item:g}" for item in items]
    elif values.dtype == np.float64:
        words = [f"{item:f}" for item in items]
    else:
        words = ["0" if abs(item) < 1e-8 else f"{item:.9f}" for item in items]
    if "nan" in words:  # Python drops the sign
        for at in np.flatnonzero(np.isnan(values) & np.signbit(values)):
            words[at] = "-nan"
    return words


def _flattened(column: pa.Array) -> list[NDArray[Any]]:
    """The values of each sample."""
    bounds = np.arange(len(column) + 1)
    while pa.types.is_list(column.type):
        bounds, column = column.offsets.to_numpy()[bounds], column.values
    values = column.to_numpy(zero_copy_only=False)
    return [values[start:stop] for start, stop in pairwise(bounds.tolist())]


def sample_lines(samples: Samples, simple: bool) -> Iterator[str]:
    columns = {
        escape(name): None if column is None else _flattened(column.arrow())
        for name, column in samples.columns.items()
    }
    for at in range(len(samples.rows)):
        if simple:  # a field that is missing keeps its place
            cells = [numbers(c[at], True) if c else "" for c in columns.values()]
        else:
            cells = [
                escape(texts[at]) if texts else "" for texts in (samples.ids, samples.contents)
            ]
            cells += [f"{n}:{len(c[at])}:{numbers(c[at], False)}" for n, c in columns.items() if c]
        yield "\t".join(cells) + "\n"


def parameter_line(parameter: Parameter) -> str:
    values = numbers(as_numpy(parameter.values).reshape(-1), False)
    return f"({parameter.device},{parameter.step},{escape(parameter.name)}){values}\n"


class TextFile:
    """`part-RRR-TTTTT`, with the next free number for each attempt."""

    def __init__(self, folder: Path, rank: int, simple: bool, quota: Quota) -> None:
        self._folder, self._rank, self._simple, self._quota = folder, rank, simple, quota
        self._path: Path | None = None
        self._lines: list[bytes] = []
        self._bytes = 0

    def add(self, record: Samples | Parameter) -> None:
        if isinstance(record, Samples):
            self._add(sample_lines(record, self._simple))
        else:
            self._add([parameter_line(record)])

    def _add(self, lines: Iterable[str]) -> None:
        for line in lines:
            data = line.encode(errors="backslashreplace")
            if len(data) > self._quota.left:
                self.flush()
                raise Quota.Spent
            self._quota.left -= len(data)
            self._lines.append(data)
            self._bytes += len(data)
            if self._bytes >= _WRITE_BYTES:
                self.flush()

    def flush(self) -> None:
        if not self._lines:
            return
        data, self._lines, self._bytes = b"".join(self._lines), [], 0
        path = self._path = self._path or self._next_path()
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            if path.exists():
                _trim(path)
            raise

    def _next_path(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(self._folder.glob(f"part-{self._rank:03d}-{'[0-9]' * 5}"))
        if earlier:
            _trim(earlier[-1])
        number = int(earlier[-1].name[-5:]) + 1 if earlier else 0
        return self._folder / f"part-{self._rank:03d}-{number:05d}"


def _trim(path: Path) -> None:
    """Remove the unfinished record that a kill or a full disk may have left."""
    if path.stat().st_size:
        with path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                end = data.rfind(b"\n") + 1
            file.truncate(end)
