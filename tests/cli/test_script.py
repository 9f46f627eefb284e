"""A script cannot tell our launcher from `python`."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from opwatch import OpwatchError
from opwatch.cli.script import Script

INTROSPECT = """\
import atexit, pickle, sys

class Sample:
    pass

print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__loader__), type(__builtins__))
atexit.register(lambda: print(pickle.dumps(Sample())))
"""
LAUNCHER = """\
import sys
from opwatch.cli.script import Script

_, first, *rest = sys.argv
script = Script.from_module(rest[0], rest[1:]) if first == "-m" else Script.from_path(first, rest)
script.execute()
"""


@pytest.fixture
def project():
    Path("app").mkdir()
    Path("app/__init__.py").touch()
    Path("app/__main__.py").write_text(INTROSPECT)
    Path("app/train.py").write_bytes(INTROSPECT.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("link.py").symlink_to("app/train.py")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", INTROSPECT)
    Path("bin").mkdir()
    Path("bin/launcher.py").write_text(LAUNCHER)


@pytest.mark.parametrize(
    "target", ["app/train.py", "link.py", "app", "app.zip", "-m app.train", "-m app"]
)
def test_it_sees_what_python_would_show_it(project, target):
    def output(*launcher):
        command = [sys.executable, *launcher, *target.split(), "--lr", "1"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert output("bin/launcher.py") == output()


@pytest.mark.parametrize(
    ("find", "name", "words"),
    [
        (Script.from_path, "absent.py", "no such file$"),
        (Script.from_path, "python3", "leave out `python3`"),
        (Script.from_path, "torchrun", "put it first"),
        (Script.from_path, "bin", r"has no __main__\.py"),
        (Script.from_module, "absent", "no such module"),
        (Script.from_module, "absent.train", "no such module"),
        (Script.from_module, "./train.py", "leave out -m"),
        (Script.from_module, "math", "not Python code"),
    ],
)
def test_what_cannot_be_run(project, monkeypatch, find, name, words):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(OpwatchError, match=words):
        find(name, [])
