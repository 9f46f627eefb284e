"""Wording that error messages and terminal output share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that `name` most resembles, if any does."""
    folded = {candidate.casefold(): candidate for candidate in valid}
    matches = difflib.get_close_matches(name[:200].casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """The end of a sentence that refuses `name`: the nearest valid name, or else all of them."""
    names = list(valid)
    if match := nearest(name, names):
        return f"; did you mean {match!r}?"
    return f"; choose from {', '.join(names)}" if names else ""


def printable(text: str) -> str:
    """`text` with everything escaped that a terminal would obey or hide, except line feeds."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def inline(text: str) -> str:
    """The same with line feeds escaped too, for a name or an id within a line."""
    return printable(text).replace("\n", r"\n")


def shorten(text: str, width: int = 120) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
