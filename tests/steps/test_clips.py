"""The event `step` has the gradients' norm from before the loop clipped them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import opwatch
from helpers.support import read_events


class Listener:
    def __init__(self, config, context):
        self.clips = []

    @opwatch.hookimpl
    def before_update(self, step):
        step.gradient_norms()
        self.clips = step.clips


def by_norm(model):
    clip_grad_norm_(model.parameters(), 0.01)


def with_norm(model):
    total = get_total_norm([p.grad for p in model.parameters()])
    clip_grads_with_norm_(parameters=model.parameters(), max_norm=0.01, total_norm=total)


CLIPS = {
    "none": lambda model: None,
    "norm": by_norm,
    "twice": lambda model: (by_norm(model), by_norm(model)),
    "with_norm": with_norm,
    "value": lambda model: clip_grad_value_(model.parameters(), clip_value=0.001),
    "largest": lambda model: clip_grad_norm_(model.parameters(), 0.01, norm_type="inf"),
    "one_layer": lambda model: clip_grad_norm_(model[0].parameters(), 0.01),
    "each": lambda model: [clip_grad_norm_(p, 0.01) for p in model.parameters()],
}


def train(clip, device="cpu", plugins=None, scaler=None, unscale=True, optimizers=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device)
    parts = [model] if optimizers == 1 else list(model)
    updaters = [torch.optim.SGD(part.parameters(), 0.1) for part in parts]
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    norms = []
    plugins = {"listener": {"use": Listener}} if plugins is None else plugins
    with opwatch.Monitor({"plugins": plugins}) as monitor:
        for step in range(3):
            model.zero_grad()
            updaters[0].param_groups[0]["lr"] = 0.1 / (step + 1)
            scaler.scale(model(torch.randn(8, 4, device=device)).square().mean()).backward()
            grads = [p.grad for p in model.parameters()]
            norms.append(get_total_norm(grads).item() / scaler.get_scale())
            for optimizer in updaters if unscale else ():
                scaler.unscale_(optimizer)
            clip(model)
            for optimizer in updaters:
                scaler.step(optimizer)
            scaler.update()
    return monitor, norms, read_events(monitor.run_dir, "step")


@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("clip", CLIPS)
def test_the_norm_is_from_before_clipping(clip, optimizers, device):
    _, norms, events = train(CLIPS[clip], device, optimizers=optimizers)
    assert [e["step"] for e in events] == [0, 1, 2]
    assert [e["grad_norm"] for e in events] == pytest.approx(norms, rel=1e-5)
    assert [e["lr"] for e in events] == [0.1, 0.05, 0.1 / 3]


def test_without_a_plugin_that_measures_only_a_clip_gives_it(device):
    _, norms, events = train(by_norm, device, plugins={})
    assert [e["grad_norm"] for e in events] == pytest.approx(norms, rel=1e-5)
    for clip in "none", "value":
        assert [e["grad_norm"] for e in train(CLIPS[clip], device, plugins={})[2]] == [None] * 3


@pytest.mark.parametrize("unscale", [True, False])
def test_a_clip_knows_its_line_and_the_scale(unscale):
    monitor, norms, events = train(by_norm, scaler=torch.amp.GradScaler("cpu"), unscale=unscale)
    [clip] = monitor.plugin("listener").clips
    assert (clip.scale is None, clip.limit) == (unscale, 0.01)
    assert clip.source == f"{__file__}:{by_norm.__code__.co_firstlineno + 1}"
    assert [e["grad_norm"] for e in events] == pytest.approx(norms, rel=1e-5)


def test_a_clip_inside_compiled_code_leaves_the_norm_unknown():
    compiled = torch.compile(by_norm, backend="eager", fullgraph=True)
    assert [e["grad_norm"] for e in train(compiled)[2]] == [None] * 3


def test_leaving_puts_the_functions_back():
    before = clip_grad_norm_.__closure__[0].cell_contents
    train(by_norm)
    assert clip_grad_norm_.__closure__[0].cell_contents is before
