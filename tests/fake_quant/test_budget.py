"""The report's ranking of a sweep, and its rules for a budget of bits."""

import json
import random
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from typer.testing import CliRunner

import opwatch
from helpers.quantizing import config_of, data, seeded
from helpers.support import read_events
from opwatch.analysis.report.sweep import Choice, spend
from opwatch.cli import app


class Branches(nn.Module):
    """Its layers lose alike, but the output hardly depends on the quiet ones."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(32, 32, False) for name in self.GAINS})
        for seed, layer in enumerate(self.layers.values()):
            layer.weight.data = seeded(32, 32, seed=seed)

    GAINS = {"quiet": 0.01, "loud[0]": 1, "middle": 0.3, "loud0": 0.1}  # noqa: RUF012

    def forward(self, x):
        return sum(self.layers[name](x) * gain for name, gain in self.GAINS.items())


def run(*rules, **options):
    model = Branches()
    with opwatch.Monitor(config_of(*rules, **options), model) as monitor, torch.no_grad():
        for x in monitor.batches(data(2), training=False):
            model(x)
    return monitor.run_dir


def report(run_dir, *flags):
    return CliRunner().invoke(app, ["report", str(run_dir), *flags], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("rule", "wider"),
    [
        ({"select": "param:*", "bits": 4, "group_size": 8, "symmetric": False}, "int"),
        ({"select": "param:*", "format": "mxfp4"}, "mxfp8"),
        ({"select": "param:*", "format": "nvfp4"}, "fp8_e4m3"),
        ({"select": "module:layers.*", "bits": 4}, "int"),
    ],
)
def test_the_printed_rules_can_be_pasted_and_keep_the_budget(rule, wider):
    text = report(run(rule, sweep=True), "--bits", "6.9")
    assert sorted(Branches.GAINS, key=text.index) == ["loud[0]", "middle", "loud0", "quiet"]
    assert "6.00 bits on average, with 2 tensors made wider" in text
    rules = yaml.safe_load("plugins:\n  fake_quant:\n" + text[text.index("    rules:") :])
    stats = read_events(run(*rules["plugins"]["fake_quant"]["rules"]), "quant_stats")
    assert [event["bits"] for event in stats] == [4, 8, 8, 4]
    assert stats[1]["format"] == wider


def test_a_large_budget_leaves_weights_unquantized_and_other_rules_as_they_were():
    rules = [{"select": "input:layers.quiet", "bits": 6}, {"select": "param:*"}]
    (found,) = json.loads(report(run(*rules, sweep=True), "--bits", "10", "--json"))["sweeps"]
    assert (found["ranked_by"], len(found["tensors"])) == ("output_error", 5)
    skipped = {"select": "param:layers.loud[[]0].weight", "skip": True}
    assert (found["budget"]["average_bits"], found["budget"]["rules"]) == (10, [skipped, *rules])


def test_a_budget_that_cannot_be_met_or_has_no_sweep():
    rule = {"select": "param:*", "bits": 4}
    swept = run(rule, sweep=True)
    assert "With --bits N" in report(swept, "--html", "page.html")
    assert "<td>param:layers.quiet.weight</td><td>int4</td>" in Path("page.html").read_text("utf-8")
    for bits in "3.9", "nan":
        with pytest.raises(opwatch.OpwatchError, match="at least 4,"):
            report(swept, "--bits", bits)
    with pytest.raises(opwatch.OpwatchError, match="needs a run with a sweep"):
        report(run(rule), "--bits", "5")


@pytest.mark.parametrize("seed", range(20))
def test_the_budget_is_kept_and_no_further_step_fits(seed):
    rng = random.Random(seed)
    ladder = [Choice(2, 1, {}), Choice(4, 4**-2, {}), Choice(8, 4**-6, {}), Choice(16, 0, {})]
    sizes = [rng.choice([1, 3, 50]) for _ in range(rng.randint(1, 30))]
    harms = [rng.choice([rng.lognormvariate(0, 3)] * 9 + [float("inf")]) for _ in sizes]
    bits = rng.uniform(2, 17)
    chosen = [choice.bits for choice in spend(bits, sizes, harms, [ladder] * len(sizes))]
    left = sum(size * (bits - own) for size, own in zip(sizes, chosen, strict=True))
    assert left >= 0
    assert all(size * own > left for size, own in zip(sizes, chosen, strict=True) if own < 16)
