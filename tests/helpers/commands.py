"""The fixture `cli`."""

import pytest

from opwatch.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Gives its exit status, stdout and stderr."""

    def cli(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return cli
