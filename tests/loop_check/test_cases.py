"""Each bug gets its one warning, no twin gets any, and watching changes no bit."""

import linecache

import pytest
import torch

import opwatch
from helpers.loop_cases import BUGS, TWINS, Loop
from helpers.support import read_events

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALONE = {"plugins": {"loop_check": {}}}
LATE = {"decide": "late", "plugins": {"nan_check": {"mode": "replay"}, "loop_check": {}}}
CASES = [*BUGS, *TWINS]
# Loaders and NumPy stay on the host.
ON_GPU = [
    case
    for case in CASES
    if not any(word in case.__name__ for word in ("workers", "loader", "sample", "closure"))
]


def watched(case, config, fused=False, run_dir="run"):
    with opwatch.Monitor({"run_dir": run_dir, **config}) as monitor:
        model = case(Loop(monitor.batches, fused))
    events = read_events(run_dir)
    return model, [e for e in events if e["plugin"] == "loop_check" and e["level"] != "info"]


def check(case, warnings):
    if case not in BUGS:
        assert warnings == []
        return
    kind, fields = BUGS[case]
    assert [each.get("kind", each["message"]) for each in warnings] == [kind]
    [found] = warnings
    assert found["advice"] and found["evidence"]
    if fields.get("line"):
        path, _, line = found["source"].rpartition(":")
        assert linecache.getline(path, int(line)).endswith("# here\n"), found["source"]
    assert {key: found[key] for key in fields if key != "line"} == {
        key: value for key, value in fields.items() if key != "line"
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_case(case):
    check(case, watched(case, ALONE)[1])


@pytest.mark.parametrize("case", CASES[::5], ids=lambda case: case.__name__)
def test_watching_a_case_changes_no_bit(case):
    plain, state = case(Loop()).state_dict(), torch.get_rng_state()
    model, _ = watched(case, ALONE)
    torch.testing.assert_close(model.state_dict(), plain, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("case", CASES[1::8], ids=lambda case: case.__name__)
def test_a_case_beside_nan_check_and_deciding_late(case):
    check(case, watched(case, LATE, fused=True)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_GPU, ids=lambda case: case.__name__)
def test_a_case_on_the_gpu(case):
    with torch.device("cuda"):
        check(case, watched(case, LATE, fused=True)[1])
