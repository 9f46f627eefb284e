"""Which run, attempt and rank this process is, even if its process group comes later."""

from __future__ import annotations

import errno
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opwatch.distributed.launch import (
    Launch,
    find_launch,
    group_position,
    inherited,
    may_have_peers,
    new_name,
    spawn_name,
)
from opwatch.errors import ConfigError
from opwatch.events import folder

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Membership:
    """`launch` and `attempt` are a forecast until `settled`: a worker may not know its rank yet."""

    def __init__(self, run_dir: Path | None) -> None:
        # Absolute, since the script may change its working directory.
        self._requested = None if run_dir is None else Path(run_dir).absolute()
        self._parent = Path("runs").absolute()
        self._group_seen = group_position() is not None
        self._forecast_used = self.settled = False
        self._inherited = inherited.get()
        launch = None if self._inherited else find_launch(new_name())
        if self._inherited:
            self.launch = self._inherited
            self.attempt = folder.foresee(self._folder(self.launch), self.launch)
        elif launch is None and may_have_peers():
            self.launch = Launch(spawn_name() or new_name())
            self.attempt = folder.next_attempt(self._folder(self.launch), self.launch)
            if self._requested is not None:
                self.use_folder()
        else:
            self._join(launch or Launch(new_name()), self._requested)

    def use_folder(self) -> Path:
        """The run folder. Once somebody knows of it, a process that stays alone keeps it."""
        if not self.settled and not self._forecast_used:
            self._forecast_used = True
            try:
                self.attempt.run_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                _refuse_unless_full(self.attempt.run_dir, error)
        return self.attempt.run_dir

    def settle(self) -> None:
        """No group has come in time, so this process is a run of its own, or its parent's."""
        launch = self._inherited or Launch(new_name())
        self._join(launch, self.attempt.run_dir if self._forecast_used else self._requested)

    def rejoin(self) -> None:
        """The folder has been deleted, and the ledger with it."""
        self.attempt = folder.rejoin(self.attempt, self.launch)

    def follow_group(self) -> bool:
        """Join the run of a process group that has appeared. Whether anything changed."""
        if self._group_seen or (position := group_position()) is None:
            return False
        self._group_seen = True
        is_foreseen = position == (self.launch.rank, self.launch.world_size)
        if is_foreseen and (self.settled or not self._inherited):
            return False
        old, was_settled = self.attempt, self.settled
        # A process that has settled alone holds rank 0's seat, so only rank 0 can offer its run.
        can_offer = not was_settled or (position[0] == 0 and self.launch.world_size == 1)
        launch = find_launch(self.launch.name if can_offer else new_name())
        assert launch is not None
        if self._inherited:
            launch = replace(launch, round=max(launch.round, self._inherited.round))
        if was_settled and (launch.name, launch.rank) == (self.launch.name, self.launch.rank):
            self.launch = launch
            return False
        self._join(launch, self._requested)
        if old.run_dir != self.attempt.run_dir and not was_settled:
            with suppress(OSError):
                old.run_dir.rmdir()
        return True

    def _folder(self, launch: Launch) -> Path:
        return self._requested or self._parent / launch.name

    def _join(self, launch: Launch, run_dir: Path | None) -> None:
        try:
            if run_dir is None:
                self.attempt = folder.join_new(self._parent, launch)
            else:
                self.attempt = folder.join(run_dir, launch)
        except OSError as error:
            run_dir = run_dir or self._folder(launch)
            _refuse_unless_full(run_dir, error)
            self.attempt = folder.next_attempt(run_dir, launch)
        self.launch, self.settled = launch, True


def _refuse_unless_full(run_dir: Path, error: OSError) -> None:
    if error.errno not in DISK_FULL:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"run_dir: cannot use {run_dir} as the run folder: {reason}") from None
