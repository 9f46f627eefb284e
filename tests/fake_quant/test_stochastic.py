"""`rounding: stochastic`: no bias, a stream of its own, and the same draws when work repeats."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opwatch
from helpers.checking import MODES
from helpers.quantizing import (
    FORMATS,
    Net,
    assert_same_bits,
    config_of,
    data,
    seeded,
    sgd,
    train,
    watched,
)
from opwatch_plugins.fake_quant import FakeQuantizer, noise

STOCHASTIC = {"rounding": "stochastic"}
RULES = [
    {"select": "param:*.weight", "bits": 4, "axis": 0, **STOCHASTIC},
    {"select": "input:*.down", "bits": 4, "symmetric": False, **STOCHASTIC},
    {"select": "grad:*", "format": "fp8_e5m2", "observer": "ema_abs_max", **STOCHASTIC},
]
SCHEMES = [{"format": name} for name in FORMATS] + [{"bits": 3}, {"bits": 3, "symmetric": False}]


@pytest.mark.parametrize("options", SCHEMES, ids=str)
def test_the_mean_is_the_value_and_each_result_one_of_two_levels(options, device):
    row = seeded(32).clamp(-2, 2) * torch.logspace(-2, 0, 32)
    row[:2] = row[16:18] = torch.tensor([3, -3])  # so that every block clips none of the rest
    out = FakeQuantizer(**options, **STOCHASTIC, seed=0)(row.repeat(8192, 1).to(device)).cpu()
    low, high = out.aminmax(dim=0)
    inside = row.abs() < 3
    assert ((out == low) | (out == high)).all()
    spread = ((high - row) * (row - low)).clamp(min=0).sqrt() / 8192**0.5
    assert ((out.double().mean(0) - row).abs() <= 4.5 * spread + 2e-4)[inside].all()
    assert (high > low).sum() >= 24


def test_levels_stay_and_nothing_leaves_the_range(device):
    x = torch.arange(-8.0, 8.0, device=device).repeat(1 << 14)
    assert FakeQuantizer(4, symmetric=False, **STOCHASTIC)(x).equal(x)
    assert FakeQuantizer(16, dequantize=False, **STOCHASTIC)(x).abs().max() == 32767


def test_the_numbers_are_uniform_and_unrelated_to_their_neighbours_or_the_next_call():
    count = 1 << 18
    first, second = (noise.uniform(torch.tensor(seed), count).double() for seed in (7, 8))
    assert first.min() >= 0 and first.max() < 1
    others = [second, *(first.roll(lag) for lag in (1, 2, 3, 4, 8, 64, 4096))]
    for other in others:
        cells = ((first * 16).long() * 16 + (other * 16).long()).bincount(minlength=256)
        chi_square = ((cells - count / 256) ** 2).sum() / (count / 256)
        assert 160 < chi_square < 360


def test_the_modules_stream(device):
    x, before = seeded(256).to(device), torch.get_rng_state()
    quantizer = FakeQuantizer(4, **STOCHASTIC)
    first = quantizer(x)
    resumed = FakeQuantizer(4, **STOCHASTIC, seed=5)
    assert not resumed(x).equal(first)
    resumed.load_state_dict(quantizer.half().state_dict())
    assert_same_bits(quantizer.eval()(x), FakeQuantizer(4, rounding="half_even")(x))
    second = quantizer.train()(x)
    assert not second.equal(first) and resumed(x).equal(second)
    assert torch.get_rng_state().equal(before)
    assert list(FakeQuantizer().state_dict()) == ["state"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_draws(reentrant, device):
    results = []
    for options in ({}, {"wrap": partial(checkpoint, use_reentrant=reentrant)}):
        model = Net(**options)
        model.shared.up = nn.Sequential(model.shared.up, FakeQuantizer(4, **STOCHASTIC, seed=0))
        losses, _ = watched(config_of(*RULES), model.to(device), data(3, device))
        results.append(torch.cat([losses, model.first.weight.flatten()]))
    assert_same_bits(*results)


def test_each_call_and_tensor_draws_anew_and_pytorchs_generator_stands_still():
    model, x = nn.Sequential(nn.Identity(), nn.Identity()), seeded(1, 256)
    seen, before = [], torch.get_rng_state()
    config = config_of({"select": "module:[01]", "bits": 3, **STOCHASTIC})
    with opwatch.Monitor(config, model) as monitor:
        for batch in monitor.batches([x, x.clone()]):
            seen += [model[0](batch), model[0](batch), model[1](batch)]
    assert len(torch.cat(seen).unique(dim=0)) == 6
    assert torch.get_rng_state().equal(before)


def test_a_resumed_run_goes_on_with_the_same_draws_whatever_was_evaluated(device):
    batches = data(4, device)
    expected, _ = watched(config_of(*RULES), Net().to(device), batches)
    model, saved, losses = Net().to(device), None, []
    for part in batches[:2], batches[2:]:
        with opwatch.Monitor(config_of(*RULES), model, optimizer := sgd(model)) as monitor:
            if saved:
                monitor.load_state_dict(saved)
            losses.append(train(model, optimizer, monitor.batches(part)))
            with torch.no_grad():
                one, other = (model(x) for x in monitor.batches(batches[:1] * 2, training=False))
            assert one.equal(other)
            saved = copy.deepcopy(monitor.state_dict())
    assert_same_bits(torch.cat(losses), expected)


class Spy(nn.Module):
    """Keeps each output in a list that no rewind reaches."""

    def __init__(self, keep):
        super().__init__()
        self.net, self.keep = Net(), keep

    def forward(self, x):
        self.keep(out := self.net(x))
        return out / x[:, :1]


@pytest.mark.parametrize("mode", MODES)
def test_a_rerun_draws_the_same_and_a_skipped_step_uses_up_nothing(mode):
    batches, seen = data(4), []
    batches[1][0, 0] = 0
    config = config_of(*RULES, plugins={"nan_check": {"mode": mode, "action": "skip"}})
    losses, _ = watched(config, Spy(lambda out: seen.append(out.detach())), batches)
    assert len(seen) > 4 or mode != "replay"
    assert all(out.equal(seen[1]) for out in seen[1:-2])
    expected, _ = watched(config_of(*RULES), Spy(id), batches[:1] + batches[2:])
    assert_same_bits(losses[losses.isfinite()], expected)
