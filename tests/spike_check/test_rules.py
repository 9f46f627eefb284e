"""The rules alone, on seeded series: quiet on what healthy runs give, and not on trouble."""

import math
import random

import numpy as np
import pytest

from opwatch.plugin import Baseline
from opwatch_plugins.spike_check.divergence import Block, Divergence
from opwatch_plugins.spike_check.outliers import Outliers


def falling(step, start=5.0, end=1.0, steps=40):
    return end + (start - end) * math.exp(-step / steps)


def short_sequences(draw, step):
    counts = np.clip(draw.lognormal(3.5, 1.2, 16).astype(int), 1, 512)
    means = [draw.exponential(falling(step) * (1 + 2 / n), n).mean() for n in counts]
    return np.array(means), counts, True


def converging_classifier(draw, step):
    margins = draw.normal(1, 0.4, 32) * np.where(draw.random(32) < 0.002, -1, 1)
    return np.logaddexp(0, -margins * step / 25), 1, True


def diffusion(draw, step):
    floor = np.minimum(0.01 / draw.random(32), 1)
    return (floor + math.exp(-step / 15)) * draw.normal(1, 0.03, 32), 3072, False


# For a step: the samples' losses, their counts, and whether they are a classifier's.
HEALTHY = {
    "language": lambda d, s: (falling(s) * d.lognormal(0, 0.12, 16), 256, True),
    "one sequence a step": lambda d, s: (falling(s) * d.lognormal(0, 0.3, 1), 256, True),
    "short sequences": short_sequences,
    "two sources": lambda d, s: (
        d.lognormal(0, 0.1, 16) * (1 + 2 * (d.random(16) < 0.2)),
        256,
        True,
    ),
    "regression": lambda d, s: (falling(s) * d.chisquare(1, 32), 1, False),
    "converging classifier": converging_classifier,
    "diffusion": diffusion,
    "weighted diffusion": lambda d, s: (d.pareto(1.5, 32) + 1, 3072, False),
    "hinge": lambda d, s: (np.maximum(d.normal(1 - s / 60, 1, 32), 0), 1, False),
    "advantages": lambda d, s: (d.standard_t(4, 16) * (d.random() < 0.5), 20, False),
}


def far_out(series, seed, steps=200, spoil=lambda step, losses: None):
    draw, outliers, found = np.random.default_rng(seed), Outliers(), []
    for step in range(steps):
        losses, counts, is_categorical = series(draw, step)
        spoil(step, losses)
        scores = outliers.score(losses, np.broadcast_to(counts, losses.shape), is_categorical)
        if scores is not None:
            far = scores.excess > outliers.limit(scores)
            outliers.add(scores, far)
            found += [(step, row) for row in np.flatnonzero(far).tolist()]
    return found


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_tail_is_not_far_out(name):
    assert [far_out(HEALTHY[name], seed) for seed in range(3)] == [[]] * 3


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("language", 4),
        ("one sequence a step", 11),
        ("regression", 2000),
        ("converging classifier", 200),
        ("diffusion", 100),
        ("hinge", 100),
    ],
)
def test_a_bad_sample_is(name, loss):
    def spoil(step, losses):
        losses[0] = loss if step in (150, 151, 190) else losses[0]

    assert far_out(HEALTHY[name], 0, spoil=spoil) == [(150, 0), (151, 0), (190, 0)]


def spikes(values):
    baseline, found = Baseline(), []
    for step, value in enumerate(values):
        baseline.add(value, is_spike := value > baseline.limit())
        found += [step] * is_spike
    return found


def group_relative(draw, step):
    """Rounding noise, a growing KL term, and now and then a clipped ratio."""
    divergence = 4e-5 * step * draw.lognormvariate(0, 1)
    return draw.gauss(0, 1e-8) + divergence + (draw.random() < 0.03) * draw.gauss(0, 0.1)


@pytest.mark.parametrize(
    "loss",
    [
        group_relative,
        lambda draw, step: (draw.random() < 0.1) * draw.gauss(0, 0.2),
        lambda draw, step: falling(step) - 4 + draw.gauss(0, 0.05),
    ],
    ids=["group relative", "mostly zero", "through zero"],
)
def test_a_loss_around_zero_does_not_spike(loss):
    draws = map(random.Random, range(10))
    assert [spikes(loss(draw, step) for step in range(200)) for draw in draws] == [[]] * 10


def test_a_spike_stays_out_of_the_baseline_unless_it_lasts_or_keeps_coming():
    draw = random.Random(0)

    def raised(steps):
        return spikes(draw.gauss(1, 0.02) + 2 * (step in steps) for step in range(300))

    assert raised(range(50, 300, 7)) == list(range(50, 300, 7))
    assert raised(range(50, 300)) == [50, 51, 52, 53, 54]
    assert max(raised(range(50, 300, 2))) < 100


def climbs(loss, steps, rate=lambda step: 1.0):
    draw, divergence = random.Random(0), Divergence()
    readings = (Block(s, loss(s) * draw.gauss(1, 0.05), rate(s), None, 1.0) for s in range(steps))
    seen = ((each.step, divergence.see(each, loss(0), False, False)) for each in readings)
    return [(step, climb) for step, climb in seen if climb is not None and not climb.is_new_stage]


@pytest.mark.parametrize(
    ("extra", "steps", "latest_turn"),
    [
        (lambda s: s / 20, 400, 320),
        (lambda s: s / 10_000, 8000, 2000),
        (lambda s: 1.7 + 6 * math.exp(-s / 10), 500, 310),
    ],
    ids=["fast", "very slow", "a spike that never heals"],
)
def test_a_climb_is_told_of_once(extra, steps, latest_turn):
    [(_, climb)] = climbs(lambda s: falling(s) + (extra(s - 300) if s >= 300 else 0), steps)
    assert 280 <= climb.turned_at <= latest_turn


def cosine(step):
    return 0.505 + 0.495 * math.cos(math.pi * (step % 200) / 200)


def triangle(step):
    return 0.01 + abs((step + 100) % 200 - 100) / 100


@pytest.mark.parametrize(
    ("loss", "rate"),
    [
        (lambda s: falling(s) + 0.8 * cosine(s), cosine),
        (lambda s: falling(s, steps=8) + 0.3 * triangle(s), triangle),
        (lambda s: falling(s) + (4 * math.exp((300 - s) / 30) if s >= 300 else 0), None),
        (lambda s: falling(s) + (0.7 + 0.5 * math.exp((300 - s) / 80) if s >= 300 else 0), None),
    ],
    ids=["restarts", "cycles", "a spike that heals", "a harder stage"],
)
def test_what_falls_again_is_no_divergence(loss, rate):
    assert climbs(loss, 1000, rate or (lambda step: 1.0)) == []
