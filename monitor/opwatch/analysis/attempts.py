"""Which of a folder's attempts make up one run, and which merely share the folder."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from opwatch.analysis.database import Row
from opwatch.analysis.event_files import Corruption, EventFiles, merged
from opwatch.events.folder import Seat, events_path


@dataclass
class Attempt:
    number: int
    start: Row  # the event, or nothing
    ranks: list[int]
    seats: list[Seat]
    first_step: int  # where it began, whether or not that step ended
    last_step: int | None  # the last that ended
    first_time: datetime | None  # when its first and last steps ended
    last_time: datetime | None
    last_event: datetime
    continues: Attempt | None = None

    @property
    def restarts(self) -> int:
        return max((seat.restart for seat in self.seats), default=0)

    def only_started(self, other: Attempt) -> bool:
        """Whether this is a script that took no step itself, and `other` the workers it spawned."""
        if self.last_step is not None or other.restarts or not (self.seats and other.seats):
            return False
        own, theirs = self.seats[0], other.seats[0]
        return own.launch == theirs.launch and own.round < theirs.round

    def run(self) -> list[Attempt]:
        """The attempts that led to this one, and itself."""
        attempts = [self]
        while earlier := attempts[-1].continues:
            attempts.append(earlier)
        return attempts[::-1]


@dataclass
class Census:
    attempts: dict[int, Attempt]  # in order
    strays: list[tuple[int, int]]  # the attempts and ranks that only damaged lines speak of
    damage: list[Corruption]


def take_census(events: EventFiles, seats: list[Seat]) -> Census:
    seated: dict[int, list[Seat]] = defaultdict(list)
    for seat in seats:
        seated[seat.attempt].append(seat)
    tallies: dict[int, list[Row]] = defaultdict(list)
    census = Census({}, [], [])
    highest = max([*seated, *events.starts], default=None)
    in_own_file = {
        key for path, file in events.files.items() for key in file.tallies if _owns(key[1], path)
    }
    for file in events.files.values():
        damage = replace(file.damage)
        for (number, rank), tally in file.tallies.items():
            size = events.starts.get(number, {}).get("world_size", rank + 1)
            # On a full disk, the latest attempt may have neither a seat nor a start.
            never_began = highest is not None and number > highest + 1
            if never_began or (rank >= size and (number, rank) not in in_own_file):
                census.strays.append((number, rank))
                damage.add(tally["count"], tally["lines"])
            else:
                tallies[number].append(tally)
        census.damage += [damage] if damage.count else []
    reached: dict[int, int] = {}  # the last step of the run up to each attempt
    for number, own in sorted(tallies.items()):
        total = merged(own)
        # Not the step of `start`, since a script may load its state inside the `with` block.
        first = (total["highest_step"] or 0) if total["first_step"] is None else total["first_step"]
        attempt = Attempt(
            number,
            events.starts.get(number, {}),
            sorted({tally["rank"] for tally in own}),
            seated[number],
            first,
            *(total[key] for key in ("last_step", "first_time", "last_time", "last_event")),
        )
        before = attempt.continues = _continued(attempt, [*census.attempts.values()], reached)
        last = -1 if attempt.last_step is None else attempt.last_step
        reached[number] = max(last, reached[before.number] if before else -1)
        census.attempts[number] = attempt
    return census


def _owns(rank: int, path: Path) -> bool:
    return path == events_path(path.parent, rank)


def _continued(attempt: Attempt, earlier: list[Attempt], reached: dict[int, int]) -> Attempt | None:
    launches = {seat.launch for seat in attempt.seats}
    same_launch = [each for each in earlier if any(s.launch in launches for s in each.seats)]
    # A script that enters two monitors in turn has not been restarted between them.
    restarted = attempt.restarts > (same_launch[-1].restarts if same_launch else 0)
    if restarted and same_launch:
        return same_launch[-1]
    if attempt.first_step <= 0 and not restarted:
        return None
    began = attempt.first_time or attempt.last_event
    over = [each for each in earlier if each.last_time is None or each.last_time <= began]
    # The checkpoint comes from a run that got that far, and not from a false start since.
    return max(
        over,
        key=lambda each: (
            reached[each.number] >= attempt.first_step - 1,
            reached[each.number] >= 0,
            each.number,
        ),
        default=None,
    )
