"""Numbers and names as the commands print them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import groupby

from rich.cells import cell_len

from opwatch.text import inline, shorten


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Like `0-3, 7`."""
    ordered = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in groupby(ordered, lambda pair: pair[1] - pair[0])]
    return some([f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs], most)


def some(items: Sequence[object], most: int) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def one_line(text: object, width: int = 200) -> str:
    """Text from a log can neither steer the terminal nor pose as a line of ours."""
    return shorten(inline(str(text)[: width + 1]), width)


def aligned(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    flush_right = {*right}

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - cell_len(cell))
        return gap + cell if index in flush_right else cell + gap

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in rows]
