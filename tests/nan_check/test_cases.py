import contextlib

import pytest

import opwatch
from helpers import loop_nan_cases, nan_cases, rule_nan_cases
from helpers.checking import MODES, case_on, checked, finding_of, logged

CASES = [*nan_cases.CASES, *rule_nan_cases.CASES]
ON_CUDA = {"aten.native_batch_norm": "aten.cudnn_batch_norm"}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_case(build, mode, device):
    with case_on(device, build) as case:
        monitor = checked(case.model, case.optimizer, mode=mode)
        finding = finding_of(monitor, case.step, range(case.steps))
    expect = case.expect
    if expect is None:
        assert finding is None
        assert not logged(monitor)
        return
    assert (finding.step, finding.phase, finding.kind) == (expect.step, expect.phase, expect.kind)
    assert finding.module == expect.module
    if expect.phase == "input" or (expect.phase, mode) == ("optimizer", "replay"):
        assert finding.op is None
    else:
        assert finding.op in (*expect.ops, *filter(None, map(ON_CUDA.get, expect.ops)))
        assert finding.source.rpartition(":")[0] == build.__code__.co_filename
    [event] = logged(monitor)
    assert event.items() >= finding.to_dict().items()
    assert event["level"] == "error"


@pytest.mark.parametrize("build", nan_cases.CASES, ids=lambda build: build.__name__)
def test_case_without_batches_or_arguments(build):
    case, finding = build(), None
    try:
        with checked():
            for number in range(case.steps):
                case.step(number)
    except opwatch.NonFiniteError as error:
        finding = error.finding
    expect = case.expect
    assert (finding is None) == (expect is None)
    if finding is not None:
        assert (finding.step, finding.module, finding.kind) == (
            expect.step,
            expect.module,
            expect.kind,
        )
        assert finding.op in (expect.ops or [None])


@pytest.mark.parametrize("build", [*CASES, *loop_nan_cases.CASES], ids=lambda build: build.__name__)
def test_case_under_the_readmes_setting(build, device):
    with case_on(device, build) as case:
        monitor = checked(case.model, case.optimizer, mode="replay", action="skip")
        with contextlib.suppress(ValueError):
            finding_of(monitor, case.step, range(case.steps))
    expect, events = case.expect, logged(monitor)
    assert bool(events) == (expect is not None)
    if expect is not None:
        event = next(each for each in events if "during evaluation" not in (each["note"] or ""))
        found = event["step"], event["phase"], event["kind"], event["module"]
        assert found == (expect.step, expect.phase, expect.kind, expect.module)
        if expect.phase in ("input", "optimizer"):
            assert event["op"] is None
        else:
            assert event["op"] in (*expect.ops, *filter(None, map(ON_CUDA.get, expect.ops)))
            assert event["source"].rpartition(":")[0] == build.__code__.co_filename
