import subprocess
import sys

from helpers.support import ROOT


def test_the_torchrun_example_matches_one_process():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "--local-addr=127.0.0.1", ROOT / "examples/uneven_shards.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "all 14 steps match the single-process gradient" in result.stdout
