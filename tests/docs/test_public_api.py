"""docs/api.md is the promise: each name, member and signature there is the code's."""

from pkgutil import resolve_name

import opwatch
import opwatch.plugin
import opwatch.testing
from api_pages import PYTORCHS_OWN, Page, bare, members, spelled
from opwatch import hookspec
from opwatch.hosting.registry import HOOKS
from support import ROOT

PAGE = Page(ROOT / "docs/api.md")
CORES_OWN = {
    "Alarm": {"address"},
    "Kernel": {"bound"},
    "Batch": {"origin", "row_bounds"},
    "Clip": {"counted", "site"},
    "Pass": {"clips", "loss_is_read", "recording", "release", "take_loss", "work_on"},
    "Tally": {"from_slot"},
    "Schema": {
        *("call", "leading_reads", "name", "opaque", "outputs", "reads", "stand_in", "view"),
        *("call_unseen", "draws", "native", "written"),
    },
}


def test_the_names_and_their_signatures():
    for module, names in PAGE.imports.items():
        for name in names:
            if "(" in name and bare(name) not in PYTORCHS_OWN:
                assert name == spelled(bare(name), resolve_name(f"{module}:{bare(name)}"))
    listed = {module: set(map(bare, names)) for module, names in PAGE.imports.items()}
    assert listed["opwatch"] == {*opwatch.__all__, "__version__"}
    assert listed["opwatch.testing"] == set(opwatch.testing.__all__)
    assert listed["opwatch.plugin"] == set(opwatch.plugin.__all__)


def test_the_members():
    for owner, listed in PAGE.members.items():
        found = members(PAGE.owner(owner))
        assert listed == [found[n] for n in found if n not in CORES_OWN.get(owner, ())], owner


def test_the_hooks():
    assert PAGE.hooks == [spelled(hook, getattr(hookspec, hook)) for hook in HOOKS]
