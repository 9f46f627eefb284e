"""docs/api.md is the promise: each name, member and signature there is the code's."""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from pkgutil import resolve_name

import opwatch
import opwatch.plugin
import opwatch.testing
from opwatch import hookspec
from opwatch.registry import HOOKS
from support import ROOT

PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))
PYTORCHS_OWN = {"dispatch_modes", "raw_stream"}  # built-in functions, which tell no signature
CORES_OWN = {
    "Alarm": {"address"},
    "Pass": {"calls"},
    "Tally": {"from_slot"},
    "Schema": {
        *("call", "leading_reads", "name", "opaque", "outputs", "reads", "stand_in", "view"),
        "written",
    },
}


def rows(section):
    """For each row of its table, the code in each cell."""
    lines = [line for line in SECTIONS[section].splitlines() if line.startswith("| `")]
    return [[re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def bare(spelling):
    return spelling.partition("(")[0]


def spelled(name, function):
    """Like `watch(selector, fn, when=None)`."""
    given = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def members(owner):
    names = {*vars(owner), *inspect.get_annotations(owner)}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner)))):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                names.add(node.attr)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    for name in sorted(name for name in names if not name.startswith("_")):
        value = None if name in (field.name for field in fields) else getattr(owner, name, None)
        is_method = inspect.isroutine(value) and not isinstance(value, cached_property)
        yield spelled(name, value) if is_method else name


def test_the_names_and_their_signatures():
    listed = {}
    for [module], names in rows("Imports"):
        listed[module] = set(map(bare, names))
        for name in names:
            if "(" in name and bare(name) not in PYTORCHS_OWN:
                assert name == spelled(bare(name), resolve_name(f"{module}:{bare(name)}"))
    assert listed["opwatch"] == {*opwatch.__all__, "__version__"}
    assert listed["opwatch.testing"] == set(opwatch.testing.__all__)
    assert listed["opwatch.plugin"] == set(opwatch.plugin.__all__)


def test_the_members():
    homes = {"Bundle": "opwatch.bundle.reader", "Run": "opwatch.analysis.run"}
    homes |= {"Schema": "opwatch.bus.schema", "Rerun": "opwatch.steps.rerun"}
    homes |= {bare(name): module for [module], names in rows("Imports") for name in names}
    for [owner], listed in rows("Members"):
        found = members(resolve_name(f"{homes[owner]}:{owner}"))
        assert listed == [m for m in found if bare(m) not in CORES_OWN.get(owner, ())], owner


def test_the_hooks():
    listed = re.findall(r"`(.+?)`", SECTIONS["Hooks"])
    assert listed == [spelled(hook, getattr(hookspec, hook)) for hook in HOOKS]
