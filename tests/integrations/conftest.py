import sys

import pytest

from commands import cli  # noqa: F401


@pytest.fixture
def opwatch_run(cli, monkeypatch):  # noqa: F811
    """Runs a script under watch.yaml in this process, where the trainers are imported already."""
    for name in ("__main__", "__mp_main__"):
        monkeypatch.setitem(sys.modules, name, sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    monkeypatch.setattr(sys, "path", [*sys.path])
    return lambda script: cli("run", "-c", "watch.yaml", script)
