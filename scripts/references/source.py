"""Reads the signatures, members and descriptions of classes and modules."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any


def signature(function: Any) -> inspect.Signature:
    """Without `self` and the annotations."""
    given = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return inspect.Signature(kept)


def spelled(owner: Any, name: str) -> str:
    """The member's name, with its arguments if it is a method."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    value = None if name in (field.name for field in fields) else getattr(owner, name, None)
    is_method = inspect.isroutine(value) and not isinstance(value, cached_property)
    return f"{name}{signature(value)}" if is_method else name


def members(owner: type) -> set[str]:
    """Those without an underscore, including the attributes that its methods set."""
    return {name for name in {*vars(owner), *descriptions(owner)} if not name.startswith("_")}


@cache
def descriptions(owner: Any) -> dict[str, str]:
    """For each name that a class or module defines, its docstring or the `#:` comment above it."""
    lines = textwrap.dedent(inspect.getsource(owner)).splitlines()
    tree = ast.parse("\n".join(lines))
    found: dict[str, str] = {}
    for node in (tree.body[0] if inspect.isclass(owner) else tree).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = one_line(ast.get_docstring(node) or "")
        for name, line in _assigned(node):
            above = (each.strip() for each in reversed(lines[: line - 1]))
            comment = [each[2:] for each in itertools.takewhile(_is_comment, above)]
            found[name] = found.get(name) or one_line(" ".join(reversed(comment)))
    return found


def one_line(text: str) -> str:
    return " ".join(text.split())


def _is_comment(line: str) -> bool:
    return line.startswith("#:")


def _assigned(statement: ast.stmt) -> Iterator[tuple[str, int]]:
    """The variable that it sets, or the attributes of `self`, each with its line."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            yield name, statement.lineno
        case ast.FunctionDef():
            for node in ast.walk(statement):
                match node:
                    case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                        yield node.attr, node.lineno
