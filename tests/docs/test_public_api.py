"""docs/api.toml is the promise: nothing becomes public, or stays undescribed, by accident."""

import dataclasses

import pytest

import opwatch
import opwatch.plugin
import opwatch.testing
from opwatch.hosting.registry import HOOKS
from references import api
from references.source import descriptions, members, spelled

CORES_OWN = {
    "Alarm": {"address"},
    "Kernel": {"bound", "is_loaded"},
    "Batch": {"origin", "row_bounds"},
    "Clip": {"counted", "norm", "site"},
    "Pass": {
        "clips",
        "leave_out",
        "measure",
        "loss_is_read",
        "recording",
        "release",
        "take_loss",
        "work_on",
    },
    "Relay": {"has_alerts"},
    "SampleLosses": {"by_row"},
    "Tally": {"from_slot"},
    "Schema": {
        *("call", "leading_reads", "name", "opaque", "outputs", "reads", "stand_in", "view"),
        *("call_unseen", "draws", "native", "written"),
    },
}
ADVICE = "list it in docs/api.toml, or make it private"


@pytest.mark.parametrize("module", [opwatch, opwatch.plugin, opwatch.testing])
def test_every_exported_name_is_promised(module):
    listed = {each.name for each in api.promises() if each.module == module.__name__}
    assert listed - {"hookspec"} == set(module.__all__) - {"hookimpl"}, ADVICE


def test_every_member_and_hook_is_promised():
    for promise in api.promises():
        if promise.name == "hookspec":
            assert promise.members == set(HOOKS), ADVICE
        elif promise.rows:
            public = members(promise.value) - CORES_OWN.get(promise.name, set())
            assert promise.members - {"__call__"} == public, f"{promise.name}: {ADVICE}"


@dataclasses.dataclass
class Example:
    #: A field, described
    #: on two lines.
    field: object = len
    # A plain comment is for those who read the source.
    other: int = 0

    def __post_init__(self):
        #: An attribute.
        self.attribute, self._hidden = 1, 2

    def method(self, value: int, *, flag: bool = False):
        """A method.

        It goes on.
        """
        self.attribute = value


def test_the_source_describes_its_members():
    assert {spelled(Example, name): descriptions(Example)[name] for name in members(Example)} == {
        "field": "A field, described on two lines.",
        "other": "",
        "attribute": "An attribute.",
        "method(value, *, flag=False)": "A method. It goes on.",
    }


@pytest.mark.parametrize(
    ("member", "complaint"), [("origin", "needs a docstring"), ("gone", "which Batch lacks")]
)
def test_a_promise_without_a_description_is_refused(monkeypatch, member, complaint):
    promise = api.Promise("opwatch.plugin", "Batch", True, [[member]])
    monkeypatch.setattr(api, "sections", lambda: {"Title": [promise]})
    with pytest.raises(LookupError, match=complaint):
        api.body()
