"""Gathers a config's mistakes, so that the user sees them all at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from opwatch.errors import ConfigError
from opwatch.text import inline, printable, shorten

MAX_SHOWN = 100

Keys = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class KeyPlace:
    """Where something was written: a line of a file, or a `--set`, which has no line."""

    source: str
    line: int | None = None
    text: str = ""

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


class Mistakes:
    def __init__(self) -> None:
        self._found: list[tuple[float, str]] = []

    def add(self, place: KeyPlace | None, keys: Keys, problem: str) -> None:
        path = shorten(inline(".".join(map(str, keys))))
        message = ": ".join(
            filter(None, (inline(str(place or "")), path, problem.replace("\n", "\n  ")))
        )
        if place is not None and place.text.strip():
            message += f"\n    {shorten(place.text.strip(' '))}"
        self._found.append((place.line if place and place.line else float("inf"), message))
        if len(self._found) > MAX_SHOWN:
            self._raise()

    def stop(self, place: KeyPlace | None, problem: str) -> NoReturn:
        """A mistake after which nothing more can be read."""
        self.add(place, (), problem)
        self._raise()

    def raise_if_any(self) -> None:
        if self._found:
            self._raise()

    def _raise(self) -> NoReturn:
        messages = [message for _, message in sorted(self._found, key=lambda found: found[0])]
        if len(messages) > MAX_SHOWN:
            messages = [f"the config has over {MAX_SHOWN} mistakes:", *messages[:MAX_SHOWN]]
        elif len(messages) > 1:
            messages.insert(0, f"the config has {len(messages)} mistakes:")
        raise ConfigError(printable("\n".join(messages))) from None
