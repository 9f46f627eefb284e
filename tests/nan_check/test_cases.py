import pytest

import nan_cases
from checking import MODES, case_on, checked, finding_of, logged

ON_CUDA = {"aten.native_batch_norm": "aten.cudnn_batch_norm"}


@pytest.mark.parametrize("given", [True, False], ids=["given", "discovered"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("build", nan_cases.CASES, ids=lambda build: build.__name__)
def test_case(build, mode, given, device):
    with case_on(device, build) as case:
        monitor = checked(*([case.model, case.optimizer] if given else []), mode=mode)
        finding = finding_of(monitor, case.step, range(case.steps))
    expect = case.expect
    if expect is None:
        assert finding is None
        assert not logged(monitor)
        return
    print(finding)
    assert (finding.step, finding.phase, finding.kind) == (expect.step, expect.phase, expect.kind)
    assert finding.module == expect.module
    if expect.phase == "input" or (expect.phase, mode) == ("optimizer", "replay"):
        assert finding.op is None
    else:
        assert finding.op in (*expect.ops, *filter(None, map(ON_CUDA.get, expect.ops)))
        assert finding.source.rpartition(":")[0] == nan_cases.__file__
    [event] = logged(monitor)
    assert event.items() >= finding.to_dict().items()
    assert event["level"] == "error"
