"""The run folder, and the ledger in it that gives each launch an attempt of its own."""

from __future__ import annotations

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from opwatch.distributed.launch import Launch
from opwatch.errors import ConfigError
from opwatch.events.lines import LineFile

FOLDER_VERSION = 1
LEDGER = "attempts.jsonl"
EVENT_FILES = "events-*.jsonl"
# How far apart the ranks of a launch may start, if a later launch could have the same name.
JOIN_WINDOW_S = 600


@dataclass(frozen=True)
class Attempt:
    run_dir: Path
    run_id: str
    number: int


class _Logged(BaseModel):
    """What lines of the ledger and of the event files have in common."""

    run_id: str
    attempt: int


class _Seat(_Logged):
    """A line of the ledger: a rank has joined an attempt."""

    schema_version: int = FOLDER_VERSION
    launch: str
    restart: int
    rank: int
    time: float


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


def next_attempt(run_dir: Path, launch: Launch) -> Attempt:
    """The attempt that would be opened now. Writes nothing."""
    earlier: list[_Logged] = [*_seats(run_dir)] or [*_last_events(run_dir)]
    if not earlier:
        # Derived, so that machines without a shared file system arrive at the same id.
        seed = f"{launch.name}/{run_dir.name}" if launch.unique else str(uuid.uuid4())
        return Attempt(run_dir, uuid.uuid5(uuid.NAMESPACE_OID, ascii(seed)).hex, 0)
    return Attempt(run_dir, earlier[0].run_id, max(line.attempt for line in earlier) + 1)


def _take_seat(run_dir: Path, launch: Launch, reuse: bool) -> Attempt | None:
    run_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(run_dir / ".attempts.lock"):
        seats = list(_seats(run_dir))
        attempt = _opened_by_peer(run_dir, seats, launch)
        if attempt is None:
            if not reuse and any(seat.restart >= launch.restart for seat in seats):
                return None
            attempt = next_attempt(run_dir, launch)
        seat = _Seat(
            run_id=attempt.run_id,
            attempt=attempt.number,
            launch=launch.name,
            restart=launch.restart,
            rank=launch.rank,
            time=time.time(),
        )
        with closing(LineFile(run_dir / LEDGER)) as ledger:
            ledger.append(seat.model_dump_json())
    return attempt


def _opened_by_peer(run_dir: Path, seats: list[_Seat], launch: Launch) -> Attempt | None:
    peers = [seat for seat in seats if (seat.launch, seat.restart) == (launch.name, launch.restart)]
    taken = {seat.attempt for seat in peers if seat.rank == launch.rank}
    for seat in peers:
        if seat.attempt not in taken and (launch.unique or time.time() - seat.time < JOIN_WINDOW_S):
            return Attempt(run_dir, seat.run_id, seat.attempt)
    return None


def _seats(run_dir: Path) -> Iterator[_Seat]:
    for line in _lines(run_dir / LEDGER):
        with suppress(ValueError, TypeError, KeyError):  # cut off by a crash
            if (version := json.loads(line)["schema_version"]) > FOLDER_VERSION:
                raise ConfigError(
                    f"run_dir {run_dir} has version {version}, from a newer opwatch; "
                    "upgrade, or choose another folder"
                )
            yield _Seat.model_validate_json(line)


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
