import pytest

from helpers.commands import cli  # noqa: F401
from helpers.packages import own_imports  # noqa: F401


@pytest.fixture
def opwatch_run(cli, own_imports):  # noqa: F811
    """Runs a script under watch.yaml in this process, where the trainers are imported already."""
    return lambda script: cli("run", "-c", "watch.yaml", script)
