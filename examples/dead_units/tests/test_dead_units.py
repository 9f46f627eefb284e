from importlib.util import find_spec

import pytest
import torch
from opwatch_dead_units import DeadUnits
from opwatch_dead_units.fired import fired_reference
from torch import nn

from opwatch import ConfigError
from opwatch.testing import run_plugin


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not (torch.cuda.is_available() and find_spec("cupy")):
        pytest.skip("needs a CUDA device and CuPy")
    return request.param


def with_dead(first_layer, dead):
    """A ReLU after `first_layer`, in which just the units `dead` are dead."""
    with torch.no_grad():
        first_layer.weight.zero_()
        first_layer.bias.fill_(1)[dead] = -1
    return nn.Sequential(first_layer, nn.ReLU())


def show(batches, **options):
    """The events for `batches` themselves, which the model's first layer passes on."""
    model = nn.Sequential(nn.Identity(), nn.PReLU(dtype=batches[0].dtype)).to(batches[0].device)
    options = {"select": ["module:0"], **options}
    return run_plugin(DeadUnits, options, model=model, batches=batches).events


def test_it_names_the_dead_units(device):
    model = with_dead(nn.Linear(8, 5), [1, 4]).to(device)
    events = run_plugin(DeadUnits, {"select": ["module:1"], "window": 2}, model=model).events
    assert [(e["event"], e["step"], e["steps"]) for e in events] == [
        ("dead_units", 1, 2),
        ("dead_units", 2, 1),
    ]
    for event in events:
        assert (event["name"], event["units"], event["dead"]) == ("module:1", 5, 2)
        assert event["first"] == [1, 4]


def test_a_compiled_model_stays_compiled(device):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    model = with_dead(nn.Linear(8, 5), [1, 4]).to(device)
    model = torch.compile(model, backend=backend, fullgraph=True)
    [event] = run_plugin(DeadUnits, {"select": ["module:1"]}, model=model).events
    assert (event["name"], event["first"], event["steps"]) == ("module:1", [1, 4], len(runs))


def test_a_dying_convolution_is_warned_of_once(device):
    model = with_dead(nn.Conv2d(1, 4, 3), [0, 1, 3]).to(device)
    options = {"select": ["module:1"], "axis": 1, "window": 1}
    images = torch.ones(2, 3, 1, 5, 5, device=device)
    events = run_plugin(DeadUnits, options, model=model, batches=images).events
    assert [e["event"] for e in events] == ["dead_units", "dying_layer", "dead_units"]
    assert events[1]["message"] == "3 of the 4 units of module:1 never fired in 1 steps"


def test_firing_once_counts_for_one_window(device):
    batches = torch.zeros(6, 2, 3, device=device)
    batches[0, 1, 0], batches[4, 0, 2] = 1, -1
    events = show(batches, window=3, warn_above=1)
    assert [event["first"] for event in events] == [[1, 2], [0, 1]]


def test_the_reference():
    values = torch.tensor([[0.0, 0.5, -0.6, torch.nan], [-0.0, -0.5, 0.0, 0.0]])
    assert fired_reference(values, -1, 0.5).tolist() == [False, False, True, True]
    assert fired_reference(values, 0, 0.5).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_every_device_agrees_with_the_reference(device, dtype, axis):
    values = torch.zeros(13, 9, 4001, dtype=dtype)
    values[2, 3, 4000], values[12, 8, 5], values[4, 0, 0], values[7, 7, 7] = 1, -2, torch.nan, 0.25
    values = values.transpose(0, 1)
    dead = (~fired_reference(values, axis, 0.25)).nonzero().flatten().tolist()
    [event] = show([values.to(device)], axis=axis, threshold=0.25)
    assert (event["dead"], event["first"]) == (values.shape[axis] - 3, dead[:16])


def test_a_missing_axis_is_named():
    with pytest.raises(ConfigError, match=r"module:1 has the shape \[4, 16\], with no axis 2"):
        run_plugin(DeadUnits, {"select": ["module:1"], "axis": 2})
