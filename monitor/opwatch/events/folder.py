"""The run folder, and the ledger in it that gives each launch an attempt of its own."""

from __future__ import annotations

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import SoftFileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from opwatch.distributed.launch import Launch
from opwatch.errors import ConfigError
from opwatch.events.lines import LineFile
from opwatch.events.liveness import Process, this_process

FOLDER_VERSION = 1
LEDGER = "attempts.jsonl"
EVENT_FILES = "events-*.jsonl"
MOST_ATTEMPTS = 1_000_000  # a higher number is damage
# How far apart the ranks of a launch may start, if a later launch could have the same name.
JOIN_WINDOW_S = 600
# A rank holds the ledger for milliseconds. One that has held it for this long was killed.
ABANDONED_S = 10.0


@dataclass(frozen=True)
class Attempt:
    run_dir: Path
    run_id: str
    number: int


class _Logged(BaseModel):
    """What lines of the ledger and of the event files have in common."""

    run_id: str
    attempt: int = Field(ge=0, lt=MOST_ATTEMPTS)


class Seat(_Logged):
    """A line of the ledger: a rank has joined an attempt."""

    schema_version: int = FOLDER_VERSION
    launch: str
    restart: int
    round: int = 0
    rank: int
    time: float
    process: Process | None = None


def events_path(run_dir: Path, rank: int) -> Path:
    return run_dir / EVENT_FILES.replace("*", f"{rank:03d}")


def join(run_dir: Path, launch: Launch) -> Attempt:
    """The attempt that a peer has opened in `run_dir`, or else a new one."""
    attempt = _take_seat(run_dir, launch, reuse=True)
    assert attempt is not None
    return attempt


def join_new(parent: Path, launch: Launch) -> Attempt:
    """The same, in a folder that only this launch and its restarts use."""
    names = itertools.chain([launch.name], (f"{launch.name}-{n}" for n in itertools.count(2)))
    return next(filter(None, (_take_seat(parent / name, launch, reuse=False) for name in names)))


def rejoin(attempt: Attempt, launch: Launch) -> Attempt:
    """After the folder was deleted: the same attempt, unless another run has moved in since."""
    with _ledger(attempt.run_dir) as seats:
        if any(seat.run_id != attempt.run_id for seat in seats):
            peers = _opened_by_peer(attempt.run_dir, seats, launch)
            attempt = peers or next_attempt(attempt.run_dir, launch)
        _sit(attempt, launch)
    return attempt


def foresee(run_dir: Path, launch: Launch) -> Attempt:
    """The attempt that `join` would give now. Writes nothing."""
    return _opened_by_peer(run_dir, [*read_seats(run_dir)], launch) or next_attempt(run_dir, launch)


def next_attempt(run_dir: Path, launch: Launch) -> Attempt:
    """The attempt that would be opened now. Writes nothing."""
    earlier: list[_Logged] = [*read_seats(run_dir)] or [*_last_events(run_dir)]
    if not earlier:
        # Derived, so that machines without a shared file system arrive at the same id.
        seed = f"{launch.name}/{run_dir.name}" if launch.unique else str(uuid.uuid4())
        return Attempt(run_dir, uuid.uuid5(uuid.NAMESPACE_OID, ascii(seed)).hex, launch.round)
    number = max(launch.round, *(line.attempt + 1 for line in earlier))
    return Attempt(run_dir, earlier[0].run_id, number)


def _take_seat(run_dir: Path, launch: Launch, reuse: bool) -> Attempt | None:
    with _ledger(run_dir) as seats:
        attempt = _opened_by_peer(run_dir, seats, launch)
        if attempt is None:
            now = launch.round, launch.restart
            if not reuse and any((seat.round, seat.restart) >= now for seat in seats):
                return None
            attempt = next_attempt(run_dir, launch)
        _sit(attempt, launch)
    return attempt


@contextmanager
def _ledger(run_dir: Path) -> Iterator[list[Seat]]:
    """The lock is a file's existence, since many network file systems have no `flock`."""
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / ".attempts.busy"
    lock = SoftFileLock(path)
    while not lock.is_locked:
        holder = _modified(path)
        try:
            lock.acquire(timeout=ABANDONED_S)
        except Timeout:
            if holder == _modified(path):
                path.unlink(missing_ok=True)
    try:
        yield list(read_seats(run_dir))
    finally:
        lock.release()


def _modified(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def _sit(attempt: Attempt, launch: Launch) -> None:
    seat = Seat(
        run_id=attempt.run_id,
        attempt=attempt.number,
        launch=launch.name,
        restart=launch.restart,
        round=launch.round,
        rank=launch.rank,
        time=time.time(),
        process=this_process(),
    )
    with closing(LineFile(attempt.run_dir / LEDGER)) as ledger:
        ledger.append(seat.model_dump_json())


def _opened_by_peer(run_dir: Path, seats: list[Seat], launch: Launch) -> Attempt | None:
    peers = [seat for seat in seats if (seat.launch, seat.round) == (launch.name, launch.round)]
    taken = {seat.attempt for seat in peers if seat.rank == launch.rank}
    for seat in peers:
        if seat.attempt not in taken and (launch.unique or time.time() - seat.time < JOIN_WINDOW_S):
            return Attempt(run_dir, seat.run_id, seat.attempt)
    return None


def read_seats(run_dir: Path) -> Iterator[Seat]:
    for line in _lines(run_dir / LEDGER):
        with suppress(ValueError, TypeError, KeyError):  # cut off by a crash
            if (version := json.loads(line)["schema_version"]) > FOLDER_VERSION:
                raise ConfigError(
                    f"run_dir {run_dir} has version {version}, from a newer opwatch; "
                    "upgrade, or choose another folder"
                )
            yield Seat.model_validate_json(line)


def _last_events(run_dir: Path) -> Iterator[_Logged]:
    """For a folder that was copied without its ledger: each file's highest attempt."""
    for path in sorted(run_dir.glob(EVENT_FILES)):
        highest = None
        for line in _lines(path):
            with suppress(ValidationError):
                event = _Logged.model_validate_json(line)
                highest = event if highest is None or event.attempt > highest.attempt else highest
        if highest is not None:
            yield highest


def _lines(path: Path) -> Iterator[bytes]:
    if path.is_file():
        with path.open("rb") as file:
            yield from file
