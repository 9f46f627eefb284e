"""More runs of the sort in nan_cases.py, whose fault lies in or between the loop's own calls.

They are model-written, after public reports.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

from helpers.nan_cases import NAN, STEPS, Case, Expect, _batches, _case, _net


class _GraphLayer(nn.Module):
    """Symmetric normalisation that zeroes the infinite factor of a node without edges."""

    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        factor = adjacency.sum(1).pow(-0.5)
        factor[factor.isposinf()] = 0
        return (factor[:, None] * adjacency * factor) @ self.fc(x)


def _graphs() -> list[Tensor]:
    """Weighted graphs of six nodes, the last of them isolated."""
    return [F.pad(torch.rand(5, 5) + 0.1, (0, 1, 0, 1)) for _ in range(STEPS)]


def snr_weight_at_last_timestep() -> Case:
    """A diffusion schedule ends at a signal of 0, where min(snr, 5) / snr is 0/0."""
    torch.manual_seed(0)
    model = _net(fc=nn.Linear(4, 8), act=nn.SiLU(), out=nn.Linear(8, 4))
    signal = torch.linspace(0.99, 0.0, 10)
    xs = _batches(4, 4)
    times = [torch.tensor(t) for t in ([0, 3, 5, 8], [1, 2, 7, 4], [6, 9, 2, 0], [3, 3, 8, 1])]

    def loss_at(i: int) -> Tensor:
        kept, noise = signal[times[i], None], torch.randn(4, 4)
        error = (model(kept.sqrt() * xs[i] + (1 - kept).sqrt() * noise) - noise).square()
        snr = kept / (1 - kept)
        return (error * (snr.clamp(max=5) / snr)).mean()

    return _case(model, loss_at, Expect(2, "forward", ("aten.div",), "nan"))


def nan_observation_stops_distribution() -> Case:
    """A simulator hands over a NaN, and torch.distributions raises before there is a loss."""
    torch.manual_seed(0)
    model = _net(fc=nn.Linear(4, 8), act=nn.ELU(), mean=nn.Linear(8, 2))
    states, actions = _batches(5, 4), _batches(5, 2)
    states[2][3, 1] = NAN
    return _case(
        model,
        lambda i: -Normal(model(states[i]), 1.0, validate_args=True).log_prob(actions[i]).mean(),
        Expect(2, "input", (), "nan"),
    )


def negative_weighted_degree() -> Case:
    """The op that gives an isolated node its harmless inf gives a negative degree NaN."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"conv": _GraphLayer(), "head": nn.Linear(4, 1)})
    xs, graphs = _batches(6, 4), _graphs()
    graphs[2][1, 3] = -9.0
    return _case(
        model,
        lambda i: model["head"](model["conv"](xs[i], graphs[i])).square().mean(),
        Expect(2, "forward", ("aten.pow",), "nan", "conv"),
    )


def svd_with_two_zero_singular_values() -> Case:
    """Collinear points give a matrix of rank one, and SVD's backward divides 0 by 0."""
    torch.manual_seed(0)

    class Align(nn.Module):
        def forward(self, points: Tensor, goal: Tensor) -> Tensor:
            left, _, right = torch.linalg.svd(points.mT @ goal)
            return points @ left @ right

    model = nn.ModuleDict({"fc": nn.Linear(3, 3), "align": Align()})
    xs, goals = _batches(2, 6, 3), _batches(2, 6, 3)
    goals[2][1, :, 1:] = 0
    return _case(
        model,
        lambda i: F.mse_loss(model["align"](model["fc"](xs[i]), goals[i]), goals[i]),
        Expect(2, "backward", ("aten.div",), "nan", "align"),
    )


class _ShapeLoss(nn.Module):
    """Overlap of centred boxes, given as width and height, plus a term for their aspect."""

    def forward(self, size: Tensor, true: Tensor) -> Tensor:
        shared = torch.minimum(size, true).prod(-1)
        miss = 1 - shared / (size.prod(-1) + true.prod(-1) - shared)
        angle, true_angle = (size[:, 0] / size[:, 1]).atan(), (true[:, 0] / true[:, 1]).atan()
        aspect = 0.4 * (angle - true_angle).square()
        with torch.no_grad():
            balance = aspect / (miss + aspect)
        return (miss + balance * aspect).mean()


def box_matches_exactly() -> Case:
    """A perfect box makes the aspect term's balance 0/0, under no_grad."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"fc": nn.Linear(4, 2, bias=False), "criterion": _ShapeLoss()})
    xs, true = _batches(5, 4), [t.abs() + 0.5 for t in _batches(5, 2)]
    xs[2][3], true[2][3] = 0.0, 1.0
    return _case(
        model,
        lambda i: model["criterion"](model["fc"](xs[i]).exp(), true[i]),
        Expect(2, "forward", ("aten.div",), "nan", "criterion"),
    )


def ema_cast_to_half_and_back() -> Case:
    """Validation casts the live EMA copy to fp16 and back; a large statistic stays inf."""
    torch.manual_seed(0)
    net = _net(norm=nn.BatchNorm1d(4, momentum=0.9), fc=nn.Linear(4, 1))
    ema = copy.deepcopy(net).requires_grad_(False).eval()
    model = nn.ModuleDict({"net": net, "ema": ema})
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    xs = [x * torch.tensor([1, 1, 900, 1]) for x in _batches(8, 4)]

    def step(i: int) -> None:
        if i == 2:
            with torch.no_grad():
                ema.half()(xs[0].half())
            ema.float()
        optimizer.zero_grad()
        net(xs[i]).square().mean().backward()
        optimizer.step()
        for mean, now in zip(ema.state_dict().values(), net.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.mul_(0.5).add_(now, alpha=0.5)

    return Case(model, optimizer, step, STEPS, Expect(2, "forward", ("aten._to_copy",), "inf"))


CASES = [
    snr_weight_at_last_timestep,
    nan_observation_stops_distribution,
    negative_weighted_degree,
    svd_with_two_zero_singular_values,
    box_matches_exactly,
    ema_cast_to_half_and_back,
]
