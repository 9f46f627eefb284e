import pytest

from opwatch.cli import main
from packages import site  # noqa: F401


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Gives its exit status, stdout and stderr."""

    def cli(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return (stop.value.code, *capsys.readouterr())

    return cli
