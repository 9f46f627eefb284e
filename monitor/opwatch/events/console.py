"""The short rendering of events on stderr."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from opwatch.text import printable, shorten


def say(text: str) -> None:
    # One write, so that ranks do not interleave. A closed stderr must not stop training.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"opwatch: {printable(text)}\n")
        sys.stderr.flush()


def render(head: Mapping[str, Any], fields: Mapping[str, Any], several_ranks: bool) -> str:
    """An event's `message`, or else its name and fields, after where it comes from."""
    origin = [head["plugin"]] if head["plugin"] else []
    origin += [f"rank {head['rank']}"] if several_ranks else []
    origin += [f"step {head['step']}"]
    body = fields.get("message") or " ".join(
        [head["event"], *(f"{key}={shorten(str(value), 60)}" for key, value in fields.items())]
    )
    return f"{head['level']} ({', '.join(origin)}): {body}"


def render_start(fields: Mapping[str, Any], run_dir: Path, attempt: int) -> str:
    plugins = ", ".join(fields.get("config", {}).get("plugins", ())) or "no plugins"
    again = f", attempt {attempt}" if attempt else ""
    return f"watching with {plugins}; events go to {run_dir}{again}"
