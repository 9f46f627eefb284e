"""A message in each service's form. Nothing in it can ping a channel or become markup."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any

from opwatch_plugins.notify.alerts import Alert
from opwatch_plugins.notify.config import Format

VERSION = 1
MOST_ALERTS = 20
# Discord takes 2,000 UTF-16 units, of which the last line and the fences need some.
TEXT_UNITS, LINE_UNITS = 1800, 240
_DONE = {"raise": "; the run is stopped", "skip": "; the step is skipped"}
_NOUNS = {"row": "rows {} of the batch", "index": "indices {} of the data set"}
# A space of no width parts a mention from its sign, and a backtick from the next.
_BROKEN = str.maketrans({"@": "@\u200b", "`": "`\u200b"})


def body(form: Format, run: dict[str, Any], alerts: Sequence[Alert], left_out: int) -> Any:
    """`left_out` counts the alerts that did not fit in the outbox."""
    ordered = sorted(alerts, key=lambda alert: (not alert.is_final, alert.step, alert.rank))
    text = _text(run, ordered, left_out)
    if form == "discord":
        return {"content": f"```text\n{text}\n```", "allowed_mentions": {"parse": []}}
    if form == "slack":
        plain = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
        return {"text": html.escape(text, quote=False), **plain}
    return {
        "schema_version": VERSION,
        "text": text.replace("<!", "<\u200b!"),  # many chats take this field as Slack would
        **run,
        "alerts": [alert.model_dump() for alert in ordered[:MOST_ALERTS]],
        "left_out": left_out + len(ordered[MOST_ALERTS:]),
    }


def _text(run: dict[str, Any], alerts: Sequence[Alert], left_out: int) -> str:
    blocks = [_line(f"opwatch: {run['run']}")]
    for block in map(_block, alerts):
        if _units("\n".join([*blocks, block])) > TEXT_UNITS:
            blocks += [] if blocks[1:] else [_cut(block, TEXT_UNITS - LINE_UNITS)]
            break
        blocks.append(block)
    if more := left_out + len(alerts) - len(blocks[1:]):
        blocks.append(f"and {more:,} more, which opwatch report lists")
    return "\n".join(blocks)


def _block(alert: Alert) -> str:
    kind = f" [{alert.kind}]" if alert.type == "problem" else ""
    rows = {
        "module": alert.module,
        "line": alert.source,
        "cause": alert.cause,
        "samples": _samples(alert),
        "text": "; ".join(map(repr, alert.texts)),
        "advice": alert.advice,
    }
    where = f"step {alert.step}, rank {alert.rank}{kind}{_DONE.get(alert.action or '', '')}"
    lines = [f"  {label:8} {text}" for label, text in rows.items() if text]
    return "\n".join([_line(f"{where}: {alert.title}", 2), *map(_line, lines)])


def _samples(alert: Alert) -> str:
    if not alert.samples:
        return ""
    text = _NOUNS.get(alert.named_by or "", "{}").format(", ".join(map(str, alert.samples)))
    if indices := ", ".join(map(str, alert.dataset_indices)):
        text += f" ({_NOUNS['index'].format(indices)})"
    return f"among {text}" if alert.whole_batch else text


def _line(text: str, widths: int = 1) -> str:
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return _cut(printable.translate(_BROKEN), widths * LINE_UNITS)


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _cut(text: str, units: int) -> str:
    if _units(text) <= units:
        return text
    return text.encode("utf-16-le")[: 2 * (units - 3)].decode("utf-16-le", "ignore") + "..."
