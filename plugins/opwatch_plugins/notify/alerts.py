"""What is told of an event. Only the fields that are named here leave the machine."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, field_validator

from opwatch_plugins.notify.config import Topic

Event = Mapping[str, Any]
MOST_SAMPLES, MOST_TEXTS, MOST_CHARACTERS = 16, 3, 500
_LONGER_THAN_A_WORD = 12
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class Alert(BaseModel):
    type: Topic
    step: int
    rank: int
    title: str
    kind: str | None = None
    op: str | None = None
    module: str | None = None
    source: str | None = None
    cause: str | None = None
    advice: str | None = None
    action: str | None = None
    samples: list[int | str] = []
    named_by: str | None = None
    dataset_indices: list[int] = []
    whole_batch: bool = False
    texts: list[str] = []

    @field_validator("title", "kind", "op", "module", "source", "cause", "advice", mode="before")
    @classmethod
    def _short_text(cls, value: Any) -> str | None:
        return None if value is None else _shortened(value)

    @property
    def is_final(self) -> bool:
        """It tells why the run is over, so no limit may leave it out."""
        return self.type in ("crash", "end") or self.action == "raise"

    def key(self, plugin: str | None = None) -> str:
        """The same on every rank that tells of the same thing."""
        same: list[Any] = [self.type, plugin]
        if self.type not in ("crash", "end"):
            same += [self.step, self.kind, self.op, self.module, self.source, self.samples]
            same += [self.rank] if self.named_by == "row" else []
        return hashlib.sha256(ascii(same).encode()).hexdigest()[:16]


def of_problem(event: Event, with_text: bool) -> Alert:
    title = str(event.get("message") or "")
    title = title if with_text else _without_text(title, event)
    own: dict[str, Any] = {key: event.get(key) for key in ("kind", "module", "source", "advice")}
    return Alert(type="problem", title=title, **own, **_shared(event, with_text))


def of_finding(event: Event, with_text: bool) -> Alert:
    """Its own message holds the samples' text, so it is worded anew."""
    what = "NaN" if event.get("kind") == "nan" else "Infinity"
    phase = f"backward of {op}" if (op := event.get("forward_op")) else event.get("phase")
    if phase == "input":
        title = f"{what} came in with {event.get('tensor') or 'the data'}"
    elif event.get("op"):
        title = f"{what} born in {event['op']} ({phase})"
    else:
        title = f"{what} arose in {phase or 'the step'}"
    own: dict[str, Any] = {
        key: event.get(key) for key in ("kind", "op", "module", "source", "cause")
    }
    own["dataset_indices"] = (event.get("dataset_indices") or [])[:MOST_SAMPLES]
    own["whole_batch"] = bool(event.get("whole_batch"))
    return Alert(type="finding", title=title, **own, **_shared(event, with_text))


def of_end(event: Event, error: BaseException | None) -> Alert:
    where, words = {"step": event["step"], "rank": event["rank"]}, event["error"]
    if words is None:
        return Alert(
            type="end", title=f"The run has finished after {event['steps']} steps", **where
        )
    if isinstance(error, KeyboardInterrupt):
        return Alert(type="end", title="The run was interrupted", **where)
    where["source"] = event["source"]
    if words == "SIGTERM":
        return Alert(type="crash", title="The run was stopped by SIGTERM", **where)
    return Alert(type="crash", title="The run has crashed", cause=words, **where)


def _shared(event: Event, with_text: bool) -> dict[str, Any]:
    samples = (event.get("samples") or [])[:MOST_SAMPLES]
    return {
        "step": event["step"],
        "rank": event.get("rank_", event["rank"]),
        "action": event.get("action"),
        "samples": [each if type(each) is int else _shortened(each) for each in samples],
        "named_by": event.get("named_by"),
        "texts": [_shortened(text) for text in _texts(event)[:MOST_TEXTS]] if with_text else [],
    }


def _texts(value: Any, everywhere: bool = False, key: str = "") -> list[str]:
    """What stands under `text` or `contents`. Only `everywhere` takes that of single tokens too."""
    if isinstance(value, dict):
        inner = (item for item in value.items() if everywhere or "tokens" not in item[0])
        return [text for name, each in inner for text in _texts(each, everywhere, name)]
    if isinstance(value, list):
        return [text for each in value for text in _texts(each, everywhere, key)]
    return [str(value)] if value and key in ("text", "contents") else []


def _without_text(message: str, event: Event) -> str:
    """A message quotes a text or its beginning. Whatever else it quotes may be of a sample too."""
    for text in sorted({*_texts(event, everywhere=True)}, key=len, reverse=True):
        starts = (repr(text[:size]) for size in range(min(len(text), MOST_CHARACTERS), 0, -1))
        if (quoted := next((each for each in starts if each in message), None)) is not None:
            message = message.replace(quoted, "...")
        if len(text) >= _LONGER_THAN_A_WORD:
            message = message.replace(text, "...")
    return _QUOTED.sub("...", message) if event.get("samples") else message


def _shortened(value: Any) -> str:
    text = str(value)
    return text if len(text) <= MOST_CHARACTERS else text[: MOST_CHARACTERS - 3] + "..."
