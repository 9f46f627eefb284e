"""The short rendering of events on stderr."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from opwatch.events.problems import problem_facts
from opwatch.text import inline, printable, shorten

# Fields whose line feeds are meant.
_PROSE = ("message", "advice", "error", "traceback")


def say(text: str) -> None:
    text = text.replace("\nopwatch:", "\n  opwatch:")  # only a new message starts like that
    # One write, so that ranks do not interleave. A closed stderr must not stop training.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"opwatch: {printable(text)}\n")
        sys.stderr.flush()


def render(head: Mapping[str, Any], fields: Mapping[str, Any], several_ranks: bool) -> str:
    """An event's `message`, or else its name and fields, after where it comes from."""
    origin = [head["plugin"]] if head["plugin"] else []
    origin += [f"rank {head['rank']}"] if several_ranks else []
    origin += [f"step {head['step']}"]
    if body := str(fields.get("message") or ""):
        for name in _with_line_feeds([fields[key] for key in fields if key not in _PROSE]):
            body = body.replace(name, inline(name))
    else:
        listed = (f"{key}={shorten(str(value), 60)}" for key, value in fields.items())
        body = inline(" ".join([head["event"], *listed]))
    if head["event"] == "problem":
        body = f"{body} [{inline(str(fields['kind']))}]" if "kind" in fields else body
        body += "".join(f"\n  {k:8} {inline(text)}" for k, text in problem_facts(fields).items())
    return f"{head['level']} ({', '.join(origin)}): {body}"


def _with_line_feeds(value: Any) -> Iterator[str]:
    """The ids and names among an event's fields that would break a line of its message."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _with_line_feeds(item)
    elif isinstance(value, str) and "\n" in value and value.strip():
        yield value


def render_start(fields: Mapping[str, Any], run_dir: Path, attempt: int) -> str:
    plugins = ", ".join(fields.get("config", {}).get("plugins", ())) or "no plugins"
    again = f", attempt {attempt}" if attempt else ""
    return f"watching with {plugins}; events go to {inline(str(run_dir))}{again}"
