"""Where a non-finite value was born, and what it did."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from opwatch.encoding import plain
from opwatch.text import inline, shorten

_COUNTED = {"nan": "NaN", "posinf": "+inf", "neginf": "-inf"}
_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Where a NaN or an infinity was born. Only `step`, `rank`, `phase` and `kind` are required."""

    #: The fields of the event [`nonfinite`](event_reference.md#nonfinite).
    step: int
    rank: int
    phase: Literal["forward", "backward", "optimizer", "input"]
    kind: Literal["nan", "inf", "spike"]
    op: str | None = None
    module: str | None = None
    source: str | None = None
    library_source: str | None = None
    forward_op: str | None = None
    cause: str | None = None
    tensor: str | None = None
    dtype: str | None = None
    shape: list[int] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    indices: list[list[int]] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    path: list[dict[str, str | None]] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    batch: int | None = None
    samples: list[int | str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    whole_batch: bool = False
    named_by: Literal["id", "row"] | None = None
    dataset_indices: list[int] = field(default_factory=list)
    dataset: str | None = None
    spans: list[dict[str, Any]] = field(default_factory=list)
    note: str | None = None
    action: Literal["raise", "skip", "warn"] = "warn"
    occurrences: int = 1
    bundle: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields as values of strict JSON."""
        return dict(plain(self))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Finding:
        """Make one from `to_dict()` or from a `nonfinite` event."""
        known = {f.name: fields[f.name] for f in dataclasses.fields(cls) if f.name in fields}
        known["values"] = [float(value) for value in known.get("values", ())]
        return cls(**known)

    def __str__(self) -> str:
        rows = {
            "module": self.module,
            "line": self.source,
            "library": self.library_source,
            "cause": self.cause,
            "tensor": self._tensor_text(),
            **sample_lines(vars(self), _SHOWN),
            "path": " > ".join(_hop_text(hop) for hop in self.path) if self.path[1:] else None,
            "damage": _listed(self.damage, 4),
            "note": self.note,
            "bundle": self.bundle,
        }
        lines = [f"  {name:8} {inline(text)}" for name, text in rows.items() if text]
        return "\n".join([inline(self._headline()), *lines])

    def _headline(self) -> str:
        what = {"nan": "NaN", "spike": "A spike"}.get(self.kind, "Infinity")
        if self.phase == "input":
            where = "came in with " + (self.tensor or "the data")
        elif self.op is None:
            where = f"arose in {'the update' if self.phase == 'optimizer' else self.phase}"
        else:
            phase = f"backward of {self.forward_op}" if self.forward_op else self.phase
            where = f"born in {self.op} ({phase})"
        again = f", for time number {self.occurrences}" if self.occurrences > 1 else ""
        skipped = "; the step is skipped" if self.action == "skip" else ""
        return f"{what} {where} at step {self.step} on rank {self.rank}{again}{skipped}"

    def _tensor_text(self) -> str | None:
        if self.dtype is None:
            return self.tensor
        counts = ", ".join(f"{n:,} {_COUNTED[kind]}" for kind, n in self.counts.items() if n)
        first = ", ".join(f"{at} = {v}" for at, v in zip(self.indices, self.values, strict=True))
        name = f"{self.tensor}, " if self.tensor and self.phase != "input" else ""
        text = f"{name}{self.dtype} {self.shape} with {counts}"
        return f"{text}; first {first}" if self.shape else text


def sample_lines(finding: Mapping[str, Any], most: int) -> dict[str, str]:
    """A finding's samples in words, by the label of each line. `most` limits each list."""
    names = [str(sample) for sample in finding["samples"] or ()]
    for at, content in enumerate((finding["contents"] or [])[: min(len(names), 3)]):
        names[at] += "" if content is None else f" {shorten(content, 60)!r}"
    parts = [_listed(names, most)] if names else []
    if by_row := finding.get("named_by") == "row":
        which = {None: "the step's batches", 0: "the batch"}
        batch = which.get(finding["batch"], f"batch {finding['batch']} of the step")
        parts = [f"{'rows' if names[1:] else 'row'} {parts[0]} of {batch}"]
    if indices := [str(index) for index in finding.get("dataset_indices") or ()]:
        noun = "indices" if indices[1:] else "index"
        parts.insert(not by_row, f"{noun} {_listed(indices, most)} of {finding['dataset']}")
    if not parts:
        return {}
    among = "among " if finding["whole_batch"] else ""
    other = f" ({parts[1]})" if parts[1:] else ""
    of_step = f" in batch {finding['batch']} of the step" if finding["batch"] and not by_row else ""
    spans = "; ".join(map(_span_text, filter(None, (finding.get("spans") or [])[:3])))
    return {"samples": f"{among}{parts[0]}{other}{of_step}", "text": spans}


def _span_text(span: Mapping[str, Any]) -> str:
    index = span["dataset_index"]
    where = f"row {span['row']}" if index is None else f"index {index}"
    if span["start"] is not None:
        where = f"tokens {span['start']}:{span['stop']} of {where}"
    return f"{where}, {shorten(span['text'], 60)!r}" if span["text"] else where


def _hop_text(hop: Mapping[str, str | None]) -> str:
    return f"{hop['op']} in {hop['module']}" if hop["module"] else str(hop["op"])


def _listed(names: list[str], shown: int) -> str:
    return ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")
