"""Reads a node in the light of the type that its option has.

`off` is False for a flag and a word for a choice; `1.10` is a number for a rate and text for a
folder. Whatever does not fit is passed on unchanged, for Pydantic to refuse.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, RootModel

from opwatch.config.nodes import Node


class Expected:
    """The types that a value may have, with unions and annotations taken apart."""

    def __init__(self, *annotations: Any) -> None:
        self._types = [member for annotation in annotations for member in _members(annotation)]
        self._classes = [
            cls for member in self._types if isinstance(cls := get_origin(member) or member, type)
        ]
        self._children: dict[tuple[int, ...], Expected] = {}

    @cached_property
    def fields(self) -> dict[str, list[Any]]:
        """The keys of the models among the types, each with its annotations."""
        fields: dict[str, list[Any]] = {}
        for model in self._classes:
            if issubclass(model, BaseModel):
                for name, field in model.model_fields.items():
                    alias = field.validation_alias or name
                    keys = alias.choices if isinstance(alias, AliasChoices) else [alias]
                    for key in keys:
                        if isinstance(key, str):
                            fields.setdefault(key, []).append(field.annotation)
        return fields

    @cached_property
    def model(self) -> type[BaseModel] | None:
        """The first model among the types."""
        return next((cls for cls in self._classes if issubclass(cls, BaseModel)), None)

    @cached_property
    def choices(self) -> list[str]:
        """The words that literals and enums among the types allow."""
        values = [v for t in self._types if get_origin(t) is Literal for v in get_args(t)]
        values += [member for cls in self._classes if issubclass(cls, Enum) for member in cls]
        words = (value.value if isinstance(value, Enum) else value for value in values)
        return [word for word in words if isinstance(word, str)]

    def child(self, key: str | int) -> Expected:
        annotations = self._annotations_at(key)
        identity = tuple(map(id, annotations))  # the items of a long list all expect the same
        if identity not in self._children:
            self._children[identity] = Expected(*annotations)
        return self._children[identity]

    def _annotations_at(self, key: str | int) -> list[Any]:
        if isinstance(key, str) and key in self.fields:
            return self.fields[key]
        annotations: list[Any] = []
        for member in self._types:
            origin, arguments = get_origin(member), get_args(member)
            if not isinstance(origin, type) or not arguments:
                continue
            if issubclass(origin, Mapping):
                annotations += arguments[-1:] if isinstance(key, str) else ()
            elif isinstance(key, int):
                fixed = origin is tuple and Ellipsis not in arguments
                annotations += arguments[key : key + 1] if fixed else arguments[:1]
        return annotations

    def read(self, node: Node) -> Any:
        """The plain value of `node`."""
        if isinstance(node.value, dict):
            return {key: self.child(key).read(item) for key, item in node.value.items()}
        if isinstance(node.value, list):
            return [self.child(index).read(item) for index, item in enumerate(node.value)]
        if node.value is None:
            # A section with every line commented out.
            is_section = any(cls is dict or issubclass(cls, BaseModel) for cls in self._classes)
            return {} if is_section and type(None) not in self._classes else None
        return self._leaf(node.value, node.text)

    def _leaf(self, value: Any, text: str | None) -> Any:
        if type(value) in self._classes and not isinstance(value, str):
            return value
        takes_number = int in self._classes or float in self._classes
        if text is not None:
            if matches := [word for word in self.choices if word.casefold() == text.casefold()]:
                return text if text in matches else matches[0]
            if not takes_number and any(issubclass(cls, str | PurePath) for cls in self._classes):
                return text
        if isinstance(value, bool) and takes_number:
            return text or str(value)  # Pydantic would take True for 1
        if isinstance(value, float) and int in self._classes and value.is_integer():
            return int(value)
        return value


def _members(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    elif type(annotation).__name__ == "TypeAliasType":
        yield from _members(annotation.__value__)
    elif origin is None and isinstance(annotation, type) and issubclass(annotation, RootModel):
        yield from _members(annotation.model_fields["root"].annotation)
    else:
        yield annotation
