"""Each guide works as written: its script shows the symptom, and its cure removes it."""

import random
import re
import runpy
import shlex
from pathlib import Path

import pytest

from helpers.commands import cli  # noqa: F401
from helpers.gloo_ranks import run_ranks
from helpers.packages import own_imports  # noqa: F401
from helpers.support import ROOT
from opwatch.cli import main

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
# A block is a file if the paragraph before it starts with the file's name.
BLOCK = re.compile(r"(?:^`([\w.]+)`[^\n]*\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pattern(shown):
    """`...` stands for any text in a line. Decimals and steps may differ between machines."""
    wildcards = {r"\.\.\.": ".*", r"-?\d+\.\d+(?:e[-+]\d+)?": r"\S+", " +": " +"}
    wildcards[r"step \d+"] = r"step \d+"
    pieces = re.split(f"({'|'.join(wildcards)})", shown.strip())
    return "".join(
        next((new for old, new in wildcards.items() if re.fullmatch(old, piece)), re.escape(piece))
        for piece in pieces
    )


def apply(diff, files):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    [file] = [file for file in files if old in file.read_text()]
    file.write_text(file.read_text().replace(old, new, 1))


def run_worker(rank, world, arguments):
    """What torchrun does in each process, whose start would take several seconds."""
    try:
        if arguments[:2] == ["-m", "opwatch"]:
            main(arguments[2:])
        runpy.run_path(*arguments, run_name="__main__")
    except SystemExit as stop:
        return stop.code
    return 0


def torchrun(*arguments):
    *options, world = arguments[:3]
    assert options == ["--standalone", "--nproc-per-node"]
    return int(any(run_ranks(int(world), run_worker, list(arguments[3:]), backend=None))), "", ""


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_the_guide(guide, cli, own_imports):  # noqa: F811
    programs = {"opwatch": cli, "torchrun": torchrun}
    files, printed, checked = [], "", 0
    random.seed()  # as in a new process
    for name, language, text in BLOCK.findall(guide.read_text(encoding="utf-8")):
        if name and language != "diff":
            files.append(Path(name))
            files[-1].write_text(text)
        elif language == "diff":
            apply(text, files)
        elif language == "sh":
            printed = ""
            for line in text.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                status, out, err = programs[program](*arguments)
                assert status == int(line.partition("# exits with ")[2] or 0), out + err
                printed += re.sub(r"(?m) +$", "", out + err)
        else:
            assert re.search(pattern(text), printed), f"The guide has\n{text}and not\n{printed}"
            checked += 1
    assert checked >= 2


def test_the_readme_shows_what_the_demo_prints(cli, own_imports):  # noqa: F811
    blocks = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    shown = [text for _, language, text in blocks if language == "text"]
    printed = cli("demo")[1]
    assert len(shown) == 3
    assert [text for text in shown if not re.search(pattern(text), printed)] == []


def test_a_wrong_line_number_is_noticed():
    shown = pattern("line .../a.py:3, loss 0.5")
    assert re.search(shown, "line  /home/a.py:3, loss 1.2e-03")
    assert not re.search(shown, "line /home/a.py:4, loss 0.5")
