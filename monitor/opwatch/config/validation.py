"""Validates a node with Pydantic, and words its errors for the person who wrote the config."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from opwatch.config.expected import Expected
from opwatch.config.mistakes import Keys, Mistakes
from opwatch.config.nodes import Node
from opwatch.text import did_you_mean, nearest, shorten

Model = TypeVar("Model", bound=BaseModel)

MAPPING = "a mapping, like `key: value`"
_LIST = "a list, like [a, b]"
_PLAIN_WORDS = {
    **dict.fromkeys(["dict_type", "model_type", "model_attributes_type"], MAPPING),
    **dict.fromkeys(["list_type", "tuple_type", "set_type", "frozen_set_type"], _LIST),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "true or false"),
    "string_type": "text",
    "path_type": "a path",
}
_MISFIT = ("_type", "literal_error", "enum")
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


@dataclass
class _Spot:
    """A node, and every error that Pydantic has for it: one for each member of a union."""

    node: Node
    expected: Expected
    siblings: Sequence[str]
    errors: list[ErrorDetails] = field(default_factory=list)


def validate(
    model: type[Model],
    node: Node,
    keys: Keys,
    mistakes: Mistakes,
    other_keys: Sequence[str] = (),
    context: dict[str, Any] | None = None,
) -> Model | None:
    """`node` as a `model`, or None with the mistakes added. `other_keys` are valid beside it."""
    expected = Expected(model)
    extra: Any = None if model.model_config.get("extra") == "allow" else "forbid"
    try:
        return model.model_validate(expected.read(node), extra=extra, context=context)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    except Exception as error:  # a plugin's validator
        problem = f"checking the options failed with {type(error).__name__}: {error}"
        mistakes.add(node.key_place, keys, problem)
        return None
    spots: dict[Keys, _Spot] = {}
    for details in errors:
        path, spot = _find(_Spot(node, expected, ()), details, other_keys)
        spots.setdefault(path, spot).errors.append(details)
    holders = {path[:length] for path in spots for length in range(len(path))}
    for path, spot in spots.items():
        # With errors further in, the members of a union that do not fit at all are noise.
        if path in holders and all(e["type"].endswith(_MISFIT) for e in spot.errors):
            continue
        _report(spot, (*keys, *path), mistakes)
    return None


def describe(node: Node) -> str:
    """A value as a message quotes it."""
    if isinstance(node.value, dict | list):
        return "a mapping" if isinstance(node.value, dict) else "a list"
    if node.value is None:
        return "empty"
    typed = node.text is not None and not isinstance(node.value, str)
    return shorten(str(node.text) if typed else repr(node.value), 60)


def _find(spot: _Spot, error: ErrorDetails, other_keys: Sequence[str]) -> tuple[Keys, _Spot]:
    """Follow an error's location, which also names union members and validators."""
    path: Keys = ()
    for key in error["loc"][: -1 if error["type"] == "missing" else None]:
        held = spot.node.value
        in_list = isinstance(held, list) and isinstance(key, int) and key < len(held)
        if in_list or (isinstance(held, dict) and key in held):
            siblings = [*spot.expected.fields, *(() if path else other_keys)]
            path, spot = (*path, key), _Spot(held[key], spot.expected.child(key), siblings)
    return path, spot


def _report(spot: _Spot, keys: Keys, mistakes: Mistakes) -> None:
    node, wanted, problems = spot.node, [], []
    for error in spot.errors:
        kind, message = error["type"], error["msg"]
        if kind in _UNKNOWN_KEY:
            name = str(error["loc"][-1])
            cramped = ":" in name and node.text == ""  # {mode:replay} is one key without a value
            hint = "; put a space after the colon" if cramped else did_you_mean(name, spot.siblings)
            mistakes.add(node.key_place, keys[:-1], f"unknown key {shorten(name)!r}{hint}")
            return
        if kind == "missing":
            problems.append(f"{error['loc'][-1]!r} is required")
        elif kind in _PLAIN_WORDS or message.startswith("Input should be "):
            wanted.append(_PLAIN_WORDS.get(kind) or message.removeprefix("Input should be "))
        else:
            problems.append(message.removeprefix("Value error, "))
    is_leaf = not isinstance(node.value, dict | list)
    if wanted and not problems:
        match = nearest(node.text or "", spot.expected.choices)
        hint = f"; did you mean {match!r}?" if match else ""
        problems = [f"should be {' or '.join(dict.fromkeys(wanted))}, not {describe(node)}{hint}"]
    for problem in dict.fromkeys(problems):
        if is_leaf and node.text and shorten(node.text, 50) not in problem and not wanted:
            problem += f" (it is {describe(node)})"
        mistakes.add(node.place if is_leaf else node.key_place or node.place, keys, problem)
