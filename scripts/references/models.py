"""The config and event references, from the Pydantic models."""

from __future__ import annotations

import inspect
import json
import tomllib
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from opwatch.config.models import Handling, Settings
from opwatch.events import models as core_events
from opwatch.plugin import Selector
from references import ROOT
from references.markdown import table
from references.source import one_line

Model = type[BaseModel]

NOTICE = "<!-- Written by scripts/generate_docs.py. Change the models, and run it again. -->"
ON_THE_LIVE_PAGE = ("loggers", "notify")
CORE = "the core"
TYPE_NAMES = {
    Any: "anything",
    NoneType: "null",
    bool: "flag",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    ByteSize: "bytes",
    Selector: "[selector](selectors.md)",
}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
OVERFLOW_GUARD = 1e15  # a bound this high only keeps arithmetic safe, and would be noise

CONFIG_INTRODUCTION = """\
Every key of a config, with its type and default. [Configuration](config.md) explains the file. A
flag is `true` or `false`, and bytes may have a unit, as in `500MB` or `2GiB`."""

PLUGINS_INTRODUCTION = """\
The top-level key `plugins` maps each plugin's key to its options. Beside those, every plugin takes
[`use`](plugins.md#loading), which defaults to its key, and:"""

EVENT_INTRODUCTION = """\
Every event of the core and the built-in plugins. [Events](events.md) explains the log. Each
warning and error also has a `message`, which explains it in words. A number that is not finite is
the text `"nan"`, `"inf"` or `"-inf"`."""


def built_in_plugins() -> list[EntryPoint]:
    """From the checkout, so that the pages do not depend on what else is installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    entries = sorted(project["entry-points"]["opwatch"].items())
    return [EntryPoint(name, target, "opwatch") for name, target in entries]


def event_models() -> dict[str, dict[str, Model]]:
    """The models by event name, for the core and for each plugin with events of its own."""
    modules = {CORE: core_events}
    for plugin in built_in_plugins():
        if find_spec(name := f"{plugin.module}.events"):
            modules[plugin.name] = import_module(name)
    return {
        owner: {
            name: model
            for model in vars(module).values()
            if _is_model(model) and "event" in model.model_fields
            for name in get_args(model.model_fields["event"].annotation)
        }
        for owner, module in modules.items()
    }


def config_page() -> Iterator[str]:
    yield from ("# Config reference", NOTICE, CONFIG_INTRODUCTION, "## Top level")
    yield from _keys(Settings, "")
    yield from ("## plugins", PLUGINS_INTRODUCTION)
    yield from _keys(Handling, "plugins.")
    for plugin in built_in_plugins():
        yield f"## {plugin.name}"
        page = f"live.md#{plugin.name}" if plugin.name in ON_THE_LIVE_PAGE else f"{plugin.name}.md"
        yield f"Under `plugins.{plugin.name}`. See [{plugin.name}]({page})."
        yield from _keys(plugin.load().Config, f"{plugin.name}.")


def event_page() -> Iterator[str]:
    yield from ("# Event reference", NOTICE, EVENT_INTRODUCTION, "## Common fields")
    yield _fields(core_events.Common.model_fields)
    for owner, models in event_models().items():
        # Not the bare name: an event may have it too, and needs the anchor.
        yield f"## Events of {owner}"
        brief = []
        for name, model in models.items():
            fields = dict(model.model_fields)
            level = _type_name(fields["level"].annotation)
            for common in ("event", "level", "message"):
                fields.pop(common, None)
            if fields:
                yield from (f"### {name}", f"{_summary(model)} Level {level}.", _fields(fields))
            else:
                brief.append([f"`{name}`", level, _summary(model)])
        if 0 < len(brief) < len(models):
            yield f"### Other events of {owner}"
        if brief:
            yield table(["Event", "Level", "When"], brief)


def _keys(model: Model, prefix: str) -> Iterator[str]:
    """The model's table, with required keys first, and a section for each model inside it."""
    fields = sorted(model.model_fields.items(), key=lambda item: not item[1].is_required())
    rows, sections = [], {}
    for name, field in fields:
        meaning = _sentence(field.description or "")
        for inner in _models_in(field.annotation):
            sections[prefix + name] = inner
            meaning += f" See [below](#{(prefix + name).replace('.', '')})."
        rows.append([f"`{name}`", _bounded_type(field), _default(field), meaning.strip()])
    yield table(["Key", "Type", "Default", "Meaning"], rows)
    for path, inner in sections.items():
        yield from (f"### {path}", _summary(inner))
        yield from _keys(inner, f"{path}.")


def _fields(fields: dict[str, FieldInfo]) -> str:
    rows = [
        [
            f"`{name}`",
            _type_name(field.annotation) + ("" if field.is_required() else ", or absent"),
            field.description or "",
        ]
        for name, field in fields.items()
    ]
    return table(["Field", "Type", "Meaning"], rows)


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin is Literal:
        return _one_of([f"`{choice}`" for choice in arguments])
    if origin in (Union, UnionType):
        return _one_of([_type_name(argument) for argument in arguments])
    if origin in (list, tuple):
        return f"list of {_type_name(arguments[0])}"
    if origin is dict:
        return "mapping" if arguments[1] is Any else f"mapping to {_type_name(arguments[1])}"
    if annotation in TYPE_NAMES:
        return TYPE_NAMES[annotation]
    if _is_model(annotation):
        return "section"
    raise TypeError(f"the manual has no word for {annotation}; add one to TYPE_NAMES")


def _bounded_type(field: FieldInfo) -> str:
    bounds = ", ".join(
        f"{sign} {bound:.10g}"
        for name, sign in BOUNDS.items()
        for constraint in field.metadata
        if (bound := getattr(constraint, name, None)) is not None and bound < OVERFLOW_GUARD
    )
    name, *nullable = _type_name(field.annotation).partition(" or null")
    return name + (f" {bounds}" if bounds else "") + "".join(nullable)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        return ""
    if isinstance(value, ByteSize):
        return f"`{value.human_readable().replace('.0', '')}`"
    return f"`{value if isinstance(value, str) else json.dumps(to_jsonable_python(value))}`"


def _models_in(annotation: Any) -> Iterator[Model]:
    if _is_model(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _is_model(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, BaseModel)


def _summary(model: Model) -> str:
    return one_line(model.__doc__ or "")


def _sentence(text: str) -> str:
    return text if not text or text.endswith(".") else f"{text}."


def _one_of(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
