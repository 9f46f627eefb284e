"""A `problem` event in words, for stderr, `watch` and the report alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_SHOWN = 8
_NOUNS = {"index": ("index", "indices"), "row": ("row", "rows")}


def problem_facts(problem: Mapping[str, Any]) -> dict[str, str]:
    """What it says beside its message, by the label of each line."""
    rows = {
        "module": problem.get("module"),
        "line": problem.get("source"),
        "samples": _samples(problem.get("samples"), str(problem.get("named_by"))),
        "advice": problem.get("advice"),
    }
    return {label: str(text) for label, text in rows.items() if text}


def _samples(samples: Any, named_by: str) -> str | None:
    if not samples or not isinstance(samples, list):
        return None
    listed = ", ".join(map(str, samples[:_SHOWN]))
    if samples[_SHOWN:]:
        listed += f" and {len(samples) - _SHOWN:,} more"
    if named_by not in _NOUNS:
        return listed
    whole = "data set" if named_by == "index" else "batch"
    return f"{_NOUNS[named_by][len(samples) > 1]} {listed} of the {whole}"
