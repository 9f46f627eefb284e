"""What each release promised still works. The pages in this folder are copies from that commit."""

import ast
import hashlib
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

from helpers.support import ROOT
from opwatch import hookspec
from opwatch.analysis.run import VIEWS
from opwatch.cli import app
from references.api import PYTORCHS_OWN, promises
from references.source import members, signature, spelled

HERE = Path(__file__).parent
# A release adds a folder and its digest. Neither ever changes.
RELEASES = {"3812b3e": "4ee34289423a11677a8471b182ba547d3b78aefce2ac6481ad76cda3ae16860e"}
pytestmark = pytest.mark.parametrize("release", RELEASES)


class Page:
    """A release's api.md, which has tables of imports and members, and a list of hooks."""

    def __init__(self, path):
        text = path.read_text(encoding="utf-8")
        self._sections = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", text, re.MULTILINE))
        #: By module and by class, spellings like `watch(selector, fn, when=None)`.
        self.imports, self.members = self._table("Imports"), self._table("Members")
        self.hooks = re.findall(r"`(.+?)`", self._sections["Hooks"])

    def _table(self, section):
        lines = [line for line in self._sections[section].splitlines() if line.startswith("| `")]
        rows = [[re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]
        return {key: spellings for [key], spellings in rows}


def bare(spelling):
    return spelling.partition("(")[0]


def promised_signature(spelling):
    source = f"def {spelling}: pass".replace("=inf", "=float('inf')")
    namespace = {}
    exec(compile(ast.parse(source), spelling, "exec"), namespace)
    return inspect.signature(namespace[bare(spelling)])


def assert_takes_the_same_calls(function, spelling):
    """New parameters need defaults, and must not move the old ones."""
    old, new = promised_signature(spelling).parameters, signature(function).parameters
    for at, (name, parameter) in enumerate(old.items()):
        assert name in new, spelling
        if parameter.kind is not parameter.KEYWORD_ONLY:
            assert (list(new).index(name), new[name].kind) == (at, parameter.kind), spelling
        assert parameter.default in (parameter.empty, new[name].default), spelling
    added = [new[name] for name in new.keys() - old.keys()]
    assert all(each.default is not each.empty for each in added), spelling


def rows_by_heading(path):
    """The first cell of each row of a generated reference, with the headings above it."""
    found, headings = set(), []
    for line in path.read_text(encoding="utf-8").splitlines():
        if heading := re.fullmatch(r"(#+) (.+)", line):
            headings[len(heading[1]) - 1 :] = [heading[2]]
        elif cell := re.match(r"\| `(.+?)`", line):
            found.add((*headings, cell[1]))
    return found


def test_the_copies_are_unedited(release):
    pages = b"".join(path.read_bytes() for path in sorted((HERE / release).iterdir()))
    assert hashlib.sha256(pages).hexdigest() == RELEASES[release]


def test_names(release):
    for module, spellings in Page(HERE / release / "api.md").imports.items():
        for spelling in spellings:
            found = resolve_name(f"{module}:{bare(spelling)}")
            if "(" in spelling and bare(spelling) not in PYTORCHS_OWN:
                assert_takes_the_same_calls(found, spelling)


def test_members(release):
    today = {promise.name: promise for promise in promises()}
    for name, spellings in Page(HERE / release / "api.md").members.items():
        owner = today[name].value
        assert set(map(bare, spellings)) <= today[name].members & members(owner), name
        for spelling in spellings:
            assert ("(" in spelled(owner, bare(spelling))) == ("(" in spelling), (name, spelling)
            if "(" in spelling:
                assert_takes_the_same_calls(getattr(owner, bare(spelling)), spelling)


def test_hooks(release):
    for spelling in Page(HERE / release / "api.md").hooks:
        arguments = signature(getattr(hookspec, bare(spelling))).parameters
        assert promised_signature(spelling).parameters.keys() <= arguments.keys()


@pytest.mark.parametrize("page", ["config_reference.md", "event_reference.md"])
def test_config_keys_and_event_fields(release, page):
    """Another test holds today's references to the models that they are written from."""
    promised = rows_by_heading(HERE / release / page)
    assert len(promised) > 50
    assert promised - rows_by_heading(ROOT / "docs" / page) == set()


def test_commands_views_and_plugins(release):
    commands = typer.main.get_command(app).commands
    found = {f"view {name}" for name in VIEWS}
    found |= {f"plugin {each.name}" for each in entry_points(group="opwatch")}
    for name, command in commands.items():
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        found |= {f"command {name}", *(f"command {name} {flag}" for flag in flags)}
    assert set((HERE / release / "names.txt").read_text().splitlines()) - found == set()
