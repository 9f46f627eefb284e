"""Builds the tree from the events of PyYAML's safe loader.

PyYAML's own constructor keeps no lines, lets a repeated key win silently, and follows YAML 1.1,
where `1e-4` is text, `010` is 8 and `1:30` is 90.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from opwatch.config.limits import MAX_BYTES, QUOTE_GLOBS, TOO_DEEP, check_limits
from opwatch.config.mistakes import KeyPlace, Keys, Mistakes
from opwatch.config.nodes import Node

_SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9](?:_?[0-9]){0,99}"
_SCALARS: list[tuple[str, str, Callable[[str], Any]]] = [
    ("null", r"|~|null", lambda _: None),
    ("bool", r"true|yes|on", lambda _: True),
    ("bool", r"false|no|off", lambda _: False),
    ("int", rf"[-+]?{_DIGITS}", int),
    ("int", r"0x[0-9a-f]{1,99}|0o[0-7]{1,99}", lambda text: int(text, 0)),
    ("float", rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?", float),
    ("float", r"[-+]?\.inf|\.nan", lambda text: float(text.replace(".", ""))),
]
_SCALAR = re.compile("|".join(f"({form})" for _, form, _ in _SCALARS), re.IGNORECASE | re.ASCII)
_NO_BREAK_SPACE = "\u00a0"
_CURLY_QUOTES = ("\u2018", "\u201c", "\u201e")
_SAVE_AS = "save the config as plain UTF-8 text"
_PLAIN_SPACES = "this line has a non-breaking space; type a plain one"


def read_file(path: Path, mistakes: Mistakes) -> Node:
    name = str(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        mistakes.stop(
            KeyPlace(name), f"cannot read the config: {getattr(error, 'strerror', error)}"
        )
    if len(data) > MAX_BYTES:
        mistakes.stop(KeyPlace(name), "the config is larger than 1 MiB")
    try:
        lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start)
        place = KeyPlace(name, line + 1, repr(error.object.split(b"\n")[line])[2:-1])
        mistakes.stop(place, f"{error.reason}; {_SAVE_AS}")

    def locate(line: int) -> KeyPlace:
        return KeyPlace(name, line + 1, lines[line] if line < len(lines) else "")

    return read_yaml(data, locate, mistakes)


def read_yaml(data: bytes, locate: Callable[[int], KeyPlace], mistakes: Mistakes) -> Node:
    """`locate` turns a line number, from 0, into a place."""
    try:
        check_limits(_events(data), locate, mistakes)
        return _Builder(_events(data), locate, mistakes).document()
    except yaml.MarkedYAMLError as error:
        mistakes.stop(*_explain_syntax(error, locate))
    except yaml.reader.ReaderError as error:
        place = locate(data.count(b"\n", 0, error.position))
        mistakes.stop(place, f"{error.reason}; {_SAVE_AS}")


def _events(data: bytes) -> Iterator[Any]:
    return iter(_SafeLoader(data).get_event, None)


def _explain_syntax(
    error: yaml.MarkedYAMLError, locate: Callable[[int], KeyPlace]
) -> tuple[KeyPlace, str]:
    place = locate(error.problem_mark.line if error.problem_mark else 0)
    problem = f"not valid YAML: {error.problem}"
    if "nesting depth" in problem:  # the parser looks ahead, and met a limit of its own
        return place, TOO_DEEP
    for above in map(locate, range(error.problem_mark.line if error.problem_mark else 0)):
        if re.match(rf"[^#'\"]*{_NO_BREAK_SPACE}", above.text):  # joins its line to the next
            return above, _PLAIN_SPACES
    if error.context and error.context_mark and (start := locate(error.context_mark.line)) != place:
        if place.text.strip() and "simple key" not in error.context:
            problem += f", {error.context} from line {start.line}"
        else:  # the parser only noticed later
            place, problem = start, f"{problem}, {error.context}"
    if "alias" in (error.context or ""):
        problem += f"; {QUOTE_GLOBS}"
    elif place.text.startswith("```"):
        problem += "; remove the Markdown fence around the config"
    elif re.match(r" *\t", place.text):
        problem += "; indent with spaces, not tabs"
    elif _NO_BREAK_SPACE in place.text:
        problem += f"; {_PLAIN_SPACES}"
    elif "escape" in problem or "hexdecimal" in problem:
        problem += "; put a value with backslashes in single quotes"
    elif "mapping values" in problem:
        problem += "; check the indentation, and that each key above has a colon and a space"
    return place, problem


class _Builder:
    def __init__(
        self, events: Iterator[Any], locate: Callable[[int], KeyPlace], mistakes: Mistakes
    ) -> None:
        self._events, self._locate, self._mistakes = events, locate, mistakes
        self._anchors: dict[str | None, Node] = {}

    def document(self) -> Node:
        root = Node(None)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, ())
                if root.value is None:
                    root = node
                elif node.value is not None:
                    self._mistakes.add(node.place, (), "a second YAML document; a config has one")
        return root

    def _node(self, event: Any, keys: Keys) -> Node:
        if not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = self._content(event, keys)
        return self._anchors[event.anchor]

    def _content(self, event: Any, keys: Keys) -> Node:
        place = self._locate(event.start_mark.line)
        if isinstance(event, yaml.ScalarEvent):
            return self._scalar(event, place, keys)
        if event.tag not in (None, "!", f"{_TAG}map", f"{_TAG}seq"):
            self._refuse_tag(event.tag, place, keys)
        if isinstance(event, yaml.MappingStartEvent):
            return Node(self._mapping(keys), place)
        items: list[Node] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, (*keys, len(items))))
        return Node(items, place)

    def _scalar(self, event: Any, place: KeyPlace, keys: Keys) -> Node:
        text = event.value
        if event.tag in ("!", f"{_TAG}str") or (event.tag is None and event.style):
            return Node(text, place, text)
        if (match := _SCALAR.fullmatch(text)) and match.lastindex:
            tag, _, convert = _SCALARS[match.lastindex - 1]
            if event.tag in (None, _TAG + tag) or (tag, event.tag) == ("int", f"{_TAG}float"):
                return Node(convert(text), place, text)
        if event.tag is not None:
            self._refuse_tag(event.tag, place, keys)
        # Pasted from a web page or a word processor, these would become part of a name unseen.
        if _NO_BREAK_SPACE in text:
            self._mistakes.stop(place, _PLAIN_SPACES)
        if text.startswith(_CURLY_QUOTES):
            self._mistakes.stop(place, 'YAML does not know curly quotes; type straight ones (")')
        return Node(text, place, text)

    def _refuse_tag(self, tag: str, place: KeyPlace, keys: Keys) -> None:
        problem = f"the YAML tag {tag.replace(_TAG, '!!')} is not allowed here"
        self._mistakes.add(place, keys, f"{problem}; a value that starts with ! needs quotes")

    def _mapping(self, keys: Keys) -> dict[str, Node]:
        own: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, (*keys, "?"))
            value = self._node(next(self._events), (*keys, key.text or ""))
            if key.text is None:
                self._mistakes.add(key.place, keys, "a key must be a name")
            elif key.text in own:
                first = own[key.text].key_place
                where = f"; it is also on line {first.line}" if first and first.line else ""
                self._mistakes.add(key.place, keys, f"duplicate key {key.text!r}{where}")
            else:
                own[key.text] = replace(value, key_place=key.place)
        return self._merged(own.pop("<<"), keys) | own if "<<" in own else own

    def _merged(self, sources: Node, keys: Keys) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for source in sources.value if isinstance(sources.value, list) else [sources]:
            if isinstance(source.value, dict):
                for key, node in source.value.items():
                    merged.setdefault(key, node)
            else:
                self._mistakes.add(sources.key_place, keys, "<< merges mappings only")
        return merged
