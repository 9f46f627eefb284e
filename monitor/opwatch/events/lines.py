"""A file that only ever grows by whole lines."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path


class LineFile:
    """Each line is one unbuffered write, so a killed process has lost none."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("a+b", buffering=0)
        self._opened = os.fstat(self._file.fileno())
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

    def is_gone(self) -> bool:
        """Whether its path leads to no file or to another one. Writing would still succeed."""
        try:
            return not os.path.samestat(self._path.stat(), self._opened)
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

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
