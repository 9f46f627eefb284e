"""Learns to embed pairs of similar points close together. One pair is an exact duplicate."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Distance(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        squared = (a - b).square().sum(dim=-1)
        return squared.sqrt()  # finite at zero, but its slope is not


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
        self.distance = Distance()

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        distance: Tensor = self.distance(self.encoder(left), self.encoder(right))
        return distance


def main() -> None:
    torch.manual_seed(0)
    left = torch.randn(256, 16)
    right = left + 0.5 * torch.randn(256, 16)
    right[170] = left[170]
    model = Siamese()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step, pair in enumerate(DataLoader(TensorDataset(left, right), batch_size=32)):
        loss = model(*pair).mean()
        print(f"step {step}  loss {loss.item():.4f}", flush=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
