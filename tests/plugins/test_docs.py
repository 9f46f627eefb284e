"""The tutorial works as written."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from helpers.commands import cli  # noqa: F401
from helpers.packages import OFFLINE, own_imports  # noqa: F401
from helpers.support import ROOT, read_events

# A block is a file if the paragraph before it starts with the file's name.
BLOCK = re.compile(r"(?:^`([\w.]+)`[^\n]*\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_the_tutorial(cli, own_imports, tmp_path):  # noqa: F811
    printed = []

    def run(program, *arguments):
        if program == "opwatch":
            status, out, err = cli(*arguments)
            assert status == 0, err
            printed.append(out + err)
        elif program == "pytest":
            names = runpy.run_path(*arguments)
            [test] = [value for name, value in names.items() if name.startswith("test_")]
            test()
        else:
            command = [sys.executable, "-m", program, *arguments, *OFFLINE, "--target", "site"]
            subprocess.run(command, check=True, capture_output=True)
            Path("largest_gradient.py").unlink()
            del sys.modules["largest_gradient"]
            sys.path.append(str(tmp_path / "site"))

    for file, language, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if file:
            Path(file).write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                run(*shlex.split(line))
        else:
            assert text in "".join(printed)
    _, first_run, query, listing, second_run = printed
    assert query.count("param_grad:0.weight") == 5
    assert len(read_events("runs/first", "large_gradient")) == 1
    assert first_run.count("opwatch: warning") == 1
    assert "largest_gradient (opwatch-largest-gradient 0.1.0)" in listing
    assert "warning (largest_gradient, step 3)" in second_run
