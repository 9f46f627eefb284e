"""Imports another version of opwatch under another name, so that one process can time both."""

import atexit
import importlib
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

NAME = "oldwatch"


def load(tree):
    """`tree` is a folder with that version's source, as `git archive COMMIT | tar x` leaves it."""
    tree, site = Path(tree), Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, site)
    shutil.copytree(tree / "monitor/opwatch", site / NAME)
    shutil.copytree(tree / "plugins/opwatch_plugins", site / f"{NAME}_plugins")
    project = tomllib.loads((tree / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    entries = [f"{key} = {value}" for key, value in project["entry-points"]["opwatch"].items()]
    (info := site / f"{NAME}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[opwatch]", *entries]))
    for path in [*site.rglob("*.py"), info / "entry_points.txt"]:
        path.write_bytes(path.read_bytes().replace(b"opwatch", NAME.encode()))
    sys.path.append(str(site))
    return importlib.import_module(NAME)


def add_option(parser):
    parser.add_argument("--beside", type=load, metavar="TREE", help="the source of another version")
