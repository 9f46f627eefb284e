"""Divergence, growing attention logits and starving experts, each beside runs that look like it."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opwatch
from helpers.spiking import data, found, mlp, monitor_for, net, problems, train
from helpers.support import ROOT, read_events


def scheduled(optimizer, factor):
    steps, rates = iter(range(10**6)), [group["lr"] for group in optimizer.param_groups]

    def after_backward():
        optimizer.param_groups[0]["lr"] = rates[0] * factor(next(steps))

    return {"optimizer": optimizer, "after_backward": after_backward}


def test_a_rate_that_climbs_too_high():
    model = mlp()
    ramp = scheduled(torch.optim.Adam(model.parameters(), 2.0), lambda n: 0.002 + (n / 200) ** 2)
    [problem] = problems(train(model, data(130), **ramp))
    assert (problem["kind"], problem["evidence"]["moved_first"]) == ("divergence", "lr")
    assert 40 <= problem["evidence"]["turned_at"] <= 90
    assert "update" in problem["evidence"]["moved"]


class Attention(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8 if n == 0 else 4, bias=False) for n in range(3))
        self.how, self.sharpness = how, nn.Buffer(torch.ones(()))

    def forward(self, x):
        parts = self.q(x) * self.sharpness, self.k(x), self.v(x)
        q, k, v = (each.unflatten(-1, (-1, 4)).transpose(1, 2) for each in parts)
        if self.how == "by hand":
            return x + ((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)
        if self.how == "fused":
            q, k, v = (F.pad(e.expand_as(q), (0, 12)) for e in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5, enable_gqa=True)
        return x + mixed[..., :4].transpose(1, 2).flatten(2)


def attend(how, sharpness, device, steps=36, wrap=lambda model: model):
    torch.manual_seed(0)
    model = net(first=Attention(how), second=Attention(how)).to(device)
    running, numbers = wrap(model), iter(range(steps))

    def loss_of(_, batch):
        model.second.sharpness.fill_(sharpness(next(numbers)))
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return running(batch).square().mean()

    batches, still = (
        torch.randn(steps, 4, 16, 8, device=device),
        torch.optim.SGD(model.parameters(), 0.0),
    )
    monitor = train(model, list(batches), loss_of, still, decide="late", settings={})
    assert read_events(monitor.run_dir, "layers_unread") == []
    return [each for each in problems(monitor) if each["kind"] == "attention_logit_growth"]


@pytest.mark.parametrize("how", ["by hand", "fused", "grouped"])
def test_logits_that_grow(how, device):
    [problem] = attend(how, lambda step: 1.25**step, device)
    assert problem["module"] == "second"
    assert problem["parameters"] == ["second.q.weight", "second.k.weight"]
    assert problem["evidence"]["largest_logit"] > 100


def test_logits_that_grow_inside_compiled_code(device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    wrap = lambda model: torch.compile(model, backend=backend, fullgraph=True)  # noqa: E731
    [problem] = attend("fused", lambda step: 1.25**step, device, wrap=wrap)
    assert problem["module"] == "second"


def test_logits_that_are_high_and_steady(device):
    assert attend("fused", lambda step: 1000, device) == []


def test_the_unstable_example_is_warned_of_before_it_overflows():
    monitor = monitor_for(decide="late", beside={"nan_check": {"mode": "replay"}}, settings={})
    with pytest.raises(opwatch.NonFiniteError), monitor:
        runpy.run_path(str(ROOT / "examples/unstable_attention.py"), run_name="__main__")
    [overflow] = read_events(monitor.run_dir, "nonfinite")
    warned = [step for kind, step in found(monitor) if kind == "attention_logit_growth"]
    assert warned and warned[0] < overflow["step"] - 2


class Mixture(nn.Module):
    def __init__(self, shares_tensor):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(4))
        if shares_tensor:
            self.experts, self.w = None, nn.Parameter(torch.randn(4, 8, 4))

    def forward(self, x):
        odds, chosen = self.gate(x).softmax(-1).topk(2)
        each = (x @ self.w) if self.experts is None else torch.stack([e(x) for e in self.experts])
        return (each[chosen, torch.arange(len(x), device=x.device)[:, None]] * odds[..., None]).sum(
            1
        )


@pytest.mark.parametrize(("shares_tensor", "starves"), [(False, True), (True, True), (True, False)])
def test_experts_that_starve(shares_tensor, starves, device):
    torch.manual_seed(0)
    model = net(moe=Mixture(shares_tensor)).to(device)
    model.moe.gate.bias.data[2] = -30 * starves
    slow = torch.optim.SGD(model.parameters(), 1e-3)
    told = problems(train(model, data(72, 64, device=device), optimizer=slow, decide="late"))
    assert [(each["kind"], each["module"]) for each in told] == [
        ("expert_collapse", "moe.gate")
    ] * starves
    for problem in told:
        assert problem["evidence"]["experts"] == [2]
        own = ["moe.w"] if shares_tensor else ["moe.experts.2.weight", "moe.experts.2.bias"]
        assert problem["parameters"] == own
