from pathlib import Path

import pytest

from helpers.packages import site  # noqa: F401
from opwatch import ConfigError
from opwatch.config import load_config


@pytest.fixture
def load(site):  # noqa: F811
    def load(source, *overrides):
        if not isinstance(source, dict):
            Path("watch.yaml").write_bytes(source.encode() if isinstance(source, str) else source)
            source = "watch.yaml"
        return load_config(source, overrides)

    return load


@pytest.fixture
def refusal(load):
    def refusal(source, *overrides):
        with pytest.raises(ConfigError) as caught:
            load(source, *overrides)
        return str(caught.value)

    return refusal
