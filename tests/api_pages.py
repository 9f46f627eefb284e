"""Reads a page in the form of docs/api.md, and finds what it names in the code."""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from pkgutil import resolve_name

PYTORCHS_OWN = {"dispatch_modes", "raw_stream"}  # built-in functions, which tell no signature
# Users get these classes from opwatch without importing them, so they may move.
UNEXPORTED = {
    "Bundle": "opwatch.bundle.reader",
    "Run": "opwatch.analysis.run",
    "Schema": "opwatch.bus.schema",
    "Rerun": "opwatch.steps.step",
}


class Page:
    def __init__(self, path):
        text = path.read_text(encoding="utf-8")
        self._sections = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", text, re.MULTILINE))
        #: By module and by class, spellings like `watch(selector, fn, when=None)`.
        self.imports, self.members = self._table("Imports"), self._table("Members")
        self.hooks = re.findall(r"`(.+?)`", self._sections["Hooks"])

    def owner(self, name):
        homes = {bare(each): module for module, names in self.imports.items() for each in names}
        return resolve_name(f"{(UNEXPORTED | homes)[name]}:{name}")

    def _table(self, section):
        lines = [line for line in self._sections[section].splitlines() if line.startswith("| `")]
        rows = [[re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]
        return {key: spellings for [key], spellings in rows}


def bare(spelling):
    return spelling.partition("(")[0]


def signature(function):
    given = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return inspect.Signature(kept)


def spelled(name, function):
    return f"{name}{signature(function)}"


def members(owner):
    """The spelling of each public member, by its name."""
    names = {*vars(owner), *inspect.get_annotations(owner)}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner)))):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                names.add(node.attr)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    found = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        value = None if name in (field.name for field in fields) else getattr(owner, name, None)
        is_method = inspect.isroutine(value) and not isinstance(value, cached_property)
        found[name] = spelled(name, value) if is_method else name
    return found
