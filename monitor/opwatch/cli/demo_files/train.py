"""Learns how far apart two points are. It has three faults: one in the loop, two in the data."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        squared: Tensor = (self.encoder(left) - self.encoder(right)).square().sum(dim=-1)
        return squared.sqrt()  # finite at zero, but its slope is not


def make_pairs() -> TensorDataset:
    left = torch.randn(2048, 16)
    right = left + 0.5 * torch.randn(2048, 16)
    right[1900] = left[1900]  # an exact duplicate
    metres = (left - right).norm(dim=-1)
    metres[1234] *= 100  # entered in centimetres
    return TensorDataset(left, right, metres)


def main() -> None:
    torch.manual_seed(0)
    model = Siamese()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step, (left, right, metres) in enumerate(DataLoader(make_pairs(), batch_size=32)):
        loss = nn.functional.smooth_l1_loss(model(left, right), metres)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}  loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
