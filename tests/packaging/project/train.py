"""A user's job for scripts/check_packaging.py. Sample 9, in step 2, is bad."""

import torch
from monitor import STEPS
from plugins.layers import build
from torch.utils.data import DataLoader

torch.manual_seed(0)
data = [{"id": number, "x": torch.randn(4)} for number in range(4 * STEPS)]
data[9]["x"][0] = torch.nan
model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in DataLoader(data, batch_size=4):
    optimizer.zero_grad()
    model(batch["x"]).square().mean().backward()
    optimizer.step()
