"""Train a click model with a ragged id feature, and compute its AUC from the dump.

    python examples/click_model.py

The clicks are synthetic: a user clicks on items that resemble those in their history.
"""

from pathlib import Path

import duckdb
import torch
from torch import nn

import opwatch

CONFIG = Path(__file__).parent.parent / "configs" / "dump.yaml"
ITEMS, TOPICS, EPOCHS = 200, 4, 4

# The Mann-Whitney statistic, with ties counted as half.
AUC = """
WITH dumped AS (SELECT step // $steps AS epoch, score, label FROM read_parquet($files)),
     ranked AS (SELECT epoch, label, rank() OVER (PARTITION BY epoch ORDER BY score)
                       + (count(*) OVER (PARTITION BY epoch, score) - 1) / 2 AS place FROM dumped)
SELECT epoch, count(*), (avg(place) FILTER (label = 1) - (sum(label) + 1) / 2) / sum(1 - label)
FROM ranked GROUP BY epoch ORDER BY epoch
"""


class ClickModel(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.history, self.item = nn.EmbeddingBag(ITEMS, width), nn.Embedding(ITEMS, width)
        self.head = nn.Linear(width, 1)

    def forward(self, history, lengths, item):
        taste = self.history(history, lengths.cumsum(0) - lengths)
        return self.head(taste * self.item(item)).squeeze(1)


def make_batch(first, size=256):
    topic, item = torch.randint(TOPICS, (size,)), torch.randint(ITEMS, (size,))
    lengths = torch.randint(0, 12, (size,))
    seen = torch.randint(ITEMS // TOPICS, (int(lengths.sum()),))
    return {
        "id": [f"impression-{number}" for number in range(first, first + size)],
        "history": seen * TOPICS + topic.repeat_interleave(lengths),
        "history_lengths": lengths,
        "item": item,
        "clicked": torch.bernoulli(torch.where(item % TOPICS == topic, 0.7, 0.05)),
    }


def main():
    torch.manual_seed(0)
    data = [make_batch(first) for first in range(0, 25_600, 256)]
    model = ClickModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with opwatch.Monitor(CONFIG, model, optimizer) as monitor:
        for _ in range(EPOCHS):
            for batch in monitor.batches(data):
                score = model(batch["history"], batch["history_lengths"], batch["item"])
                nn.functional.binary_cross_entropy_with_logits(score, batch["clicked"]).backward()
                optimizer.step()
                optimizer.zero_grad()

    files = str(monitor.run_dir / "dump" / "*.parquet")
    for epoch, samples, auc in duckdb.execute(AUC, {"files": files, "steps": len(data)}).fetchall():
        print(f"epoch {epoch}: AUC {auc:.3f} on {samples} dumped samples")


if __name__ == "__main__":
    main()
