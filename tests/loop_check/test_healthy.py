"""A sample of the programs that scripts/check_healthy.py runs."""

import pytest
import torch

from helpers.healthy_programs import outcome

CONFIG = {"decide": "late", "plugins": {"nan_check": {"mode": "replay"}, "loop_check": {}}}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", ["nano_gpt", "dcgan", "ppo", "diffusion_with_ema", "trainer_with_lora"]
)
def test_no_warning_and_the_same_weights(name):
    plain, _ = outcome(name)
    weights, events = outcome(name, CONFIG)
    assert [each["message"] for each in events if each["level"] != "info"] == []
    assert "trained_parameters" in [each["event"] for each in events]
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
