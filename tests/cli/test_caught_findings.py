"""A finding ends `opwatch run` with 3, whoever catches its error."""

from pathlib import Path

import pytest

TRAIN = """
import contextlib, torch
def train(config=None):
    net = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net(torch.full((2, 3), float("nan"))).sum().backward()
    optimizer.step()
"""
CALLERS = {
    "hydra": "import hydra\nhydra.main(version_base=None)(train)()",
    "contextlib": "with contextlib.suppress(Exception):\n    train()",
}


@pytest.mark.parametrize("library", CALLERS)
def test_status(library, cli):
    pytest.importorskip(library)
    Path("watch.yaml").write_text("plugins: {nan_check: {}}")
    Path("train.py").write_text(TRAIN + CALLERS[library])
    status, _, stderr = cli("run", "-c", "watch.yaml", "train.py")
    assert status == 3 and "stopped by a finding" in stderr
