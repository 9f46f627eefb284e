"""How many short healthy runs get a warning from spike_check. Each looks like trouble in some way.

    python benchmarks/spikes_healthy.py [--seeds 2 3]

It runs on the CPU, in a few minutes.
"""

import argparse
import gc
import inspect
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import opwatch

STEPS = 250
TEXT = torch.tensor(list(" ".join(inspect.getsource(argparse).split()).encode()))


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, outputs))


# Each kind gives a model, and a function that draws a batch and returns its loss.


def converged_classifier():
    """Nearly all losses vanish, and one label in 300 is wrong."""
    model, centers = mlp(8, 4), 1.5 * torch.randn(4, 8)

    def loss():
        labels = torch.randint(4, (32,))
        noisy = labels.where(torch.rand(32) > 1 / 300, (labels + 1) % 4)
        return F.cross_entropy(model(centers[labels] + 0.5 * torch.randn(32, 8)), noisy)

    return model, loss


def diffusion():
    """The noise is easy to predict at most time steps, and hardly at all at the first."""
    model, modes = mlp(17, 16), torch.randn(2, 16)

    def loss():
        level, noise = torch.rand(16, 1), torch.randn(16, 16)
        noisy = (1 - level) * modes[torch.randint(2, (16,))] + level * noise
        return F.mse_loss(model(torch.cat([noisy, level], 1)), noise)

    return model, loss


def weighted_diffusion():
    """It predicts the data, with the weight of the signal-to-noise ratio."""
    model, modes = mlp(9, 8), torch.randn(2, 8)

    def loss():
        clean = modes[torch.randint(2, (32,))] + 0.1 * torch.randn(32, 8)
        sigma = (1.2 * torch.randn(32, 1) - 1.2).exp()
        noisy = (clean + sigma * torch.randn(32, 8)) / (1 + sigma**2).sqrt()
        return ((model(torch.cat([noisy, sigma.log()], 1)) - clean).square() / sigma**2).mean()

    return model, loss


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 32), nn.Linear(32, 128)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.layer(self.embed(tokens), mask, is_causal=True))


def language(rows, shortest):
    model = Characters()

    def loss():
        tokens = TEXT[torch.randint(len(TEXT) - 49, (rows, 1)) + torch.arange(49)]
        lengths = shortest + ((49 - shortest) * torch.rand(rows, 1) ** 2).long()
        targets = tokens[:, 1:].masked_fill(torch.arange(48) >= lengths, -100)
        return F.cross_entropy(model(tokens[:, :-1]).mT, targets)

    return model, loss


def short_sequences():
    return language(8, shortest=1)


def one_sequence_a_step():
    return language(1, shortest=4)


def negative_likelihood():
    """The loss passes through zero, and the gradient grows as the variance shrinks."""
    model = mlp(8, 2)

    def loss():
        x = torch.randn(32, 8)
        mean, spread = model(x).unbind(1)
        return F.gaussian_nll_loss(mean, x[:, 0] + 0.1 * torch.randn(32), F.softplus(spread))

    return model, loss


def group_relative():
    """The loss starts at zero, and a KL term lifts it."""
    model, reference = mlp(8, 4), mlp(8, 4).requires_grad_(False)
    reference.load_state_dict(model.state_dict())

    def loss():
        x = torch.randn(2, 8)
        odds = model(x).log_softmax(-1)
        tries = torch.multinomial(odds.exp(), 4, replacement=True)
        reward, now = (tries == x[:, :4].argmax(1, keepdim=True)).float(), odds.gather(1, tries)
        advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
        gap = reference(x).log_softmax(-1).gather(1, tries) - now
        return (0.04 * (gap.exp() - gap - 1) - (now - now.detach()).exp() * advantage).mean()

    return model, loss


def variational():
    """Summed losses, of which the KL term is warmed up."""
    model, mixing = nn.ModuleList([mlp(16, 8), mlp(4, 16)]), torch.randn(3, 16)
    steps = iter(range(STEPS))

    def loss():
        x = (torch.randn(32, 3) @ mixing).sigmoid()
        mean, spread = model[0](x).chunk(2, 1)
        logits = model[1](mean + spread.exp() * torch.randn(32, 4))
        divergence = (mean**2 + (2 * spread).exp() - 2 * spread - 1).sum() / 2
        rebuilt = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        return rebuilt + min(next(steps) / 150, 1) * divergence

    return model, loss


def restarts():
    """A noisy regression, whose rate jumps back up every 60 steps."""
    model, rule = mlp(8, 1), torch.randn(8, 1)

    def loss():
        x = torch.randn(16, 8)
        return F.mse_loss(model(x), (x @ rule).tanh() + 0.05 * torch.randn(16, 1))

    return model, loss


def adversarial():
    model = nn.ModuleList([mlp(8, 1), mlp(4, 8)])

    def judges_loss():
        real, made = 0.5 * torch.randn(32, 8) + 2, model[1](torch.randn(32, 4)).detach()
        return (F.softplus(-model[0](real)) + F.softplus(model[0](made))).mean()

    return model, judges_loss, lambda: F.softplus(-model[0](model[1](torch.randn(32, 4)))).mean()


KINDS = (
    *(converged_classifier, diffusion, weighted_diffusion, short_sequences, one_sequence_a_step),
    *(negative_likelihood, group_relative, variational, restarts, adversarial),
)


def warnings_of(kind, seed):
    torch.manual_seed(seed)
    model, *losses = kind()
    parts, rate = (model, 2e-3) if losses[1:] else ([model], 1e-2)
    optimizers = [torch.optim.Adam(each.parameters(), rate, (0.8, 0.99)) for each in parts]
    period = 60 if kind is restarts else 10 * STEPS
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizers[0], period)
    with tempfile.TemporaryDirectory() as folder:
        config = {"run_dir": folder, "decide": "late", "plugins": {"spike_check": {}}}
        with opwatch.Monitor(
            config, list(model) if type(model) is nn.ModuleList else model, optimizers
        ):
            for _ in range(STEPS):
                for optimizer, loss in zip(optimizers, losses, strict=True):
                    optimizer.zero_grad()
                    loss().backward()
                    optimizer.step()
                schedule.step()
        lines = next(Path(folder).glob("events-*.jsonl")).read_text().splitlines()
    told = (each for each in map(json.loads, lines) if each["level"] == "warning")
    return [(each.get("kind", each["event"]), each["step"]) for each in told]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3])
    seeds, quiet = parser.parse_args().seeds, 0
    gc.freeze()
    for kind in KINDS:
        for seed in seeds:
            found = warnings_of(kind, seed)
            quiet += not found
            print(f"{kind.__name__}, seed {seed}: {found or 'quiet'}", flush=True)
    print(f"{quiet} of {len(KINDS) * len(seeds)} runs were quiet")


if __name__ == "__main__":
    main()
