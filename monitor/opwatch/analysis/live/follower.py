"""Keeps a run folder open, and starts over when its files are replaced."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from opwatch.analysis.database import for_command
from opwatch.analysis.folder import Folder, locate


class Follower:
    def __init__(self, path: str, unneeded: Collection[str]) -> None:
        locate(path)  # a mistyped name is refused, and not waited for
        self._path, self._unneeded = path, unneeded
        self._folder: Folder | None = None
        self._open = ExitStack()

    @contextmanager
    def look(self) -> Iterator[tuple[Folder, bool]]:
        """The folder as it is now, and whether it has grown.

        After an `OpwatchError`, from here or from the block, the next look reads a new `Folder`.
        """
        with self._open as undo:
            folder, self._folder = self._folder, None
            if folder is None:
                database = undo.enter_context(for_command())
                with database.progress.shown():
                    folder = Folder(database, self._path, unneeded=self._unneeded, growing=True)
                yield folder, True
            else:
                yield folder, folder.refresh()
            self._folder, self._open = folder, undo.pop_all()

    def close(self) -> None:
        self._open.close()
