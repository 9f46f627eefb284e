"""A file that only ever grows by whole lines."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


class LineFile:
    """Each line is one unbuffered write, so a killed process has lost none."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._cut_off = False
        if size := self._size():
            self._file.seek(size - 1)
            self._cut_off = self._file.read(1) != b"\n"

    def append(self, line: str) -> None:
        data = f"\n{line}\n".encode() if self._cut_off else f"{line}\n".encode()
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            if written:
                self._take_back(written)
            raise
        self._cut_off = False

    def close(self) -> None:
        self._file.close()

    def _take_back(self, written: int) -> None:
        """Remove the part of a line that still fitted, unless another process has appended."""
        was_cut_off, self._cut_off = self._cut_off, True
        with suppress(OSError):
            if (end := self._file.tell()) == self._size():
                self._file.truncate(end - written)
                self._cut_off = was_cut_off

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size
