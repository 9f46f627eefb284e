"""A script that knows nothing of opwatch. It trains until the file `done` exists."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
samples = [
    {"id": f"doc-{n}", "text": f"private words {n}", "x": x, "y": x.sum() + 0.1 * torch.randn(())}
    for n, x in enumerate(torch.randn(2400, 4))
]
samples[2000]["y"] += 300
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
pause = 0
while not Path("done").exists():
    for batch in DataLoader(samples, batch_size=16):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        time.sleep(pause)
        if Path("done").exists():
            break
    pause = 0.05
