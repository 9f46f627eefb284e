"""Installs opwatch as its users do, each time into a new environment outside the checkout.

python3 scripts/check_packaging.py            # from a wheel, an sdist and a git URL of HEAD
python3 scripts/check_packaging.py --lowest   # the wheel, on the oldest dependencies but torch
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PACKAGES = "monitor/opwatch", "plugins/opwatch_plugins"
BESIDE_THE_SOURCE = "configs", "docs", "README.md", "pyproject.toml", ".gitignore"
# Between them these use every dependency, and they need no trainer library.
LOWEST_TESTS = (
    "analysis",
    "cli/test_commands.py",
    "config",
    "dump/test_samples_and_steps.py",
    "events/test_writer.py",
    "fake_quant/test_state.py",
    "formats",
    "nan_check/test_bundles.py",
    "tensor_stats/test_records.py",
)
LOWEST_TOOLS = "pytest", "pytest-timeout", "jsonschema", "pandas"


def run(*command: object, folder: Path = ROOT) -> str:
    """The output of a command that must succeed, and that cannot import from the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(words)} ended with {done.returncode}")
    return done.stdout


def expect(what: str, found: Iterable[object], wanted: Iterable[object]) -> None:
    found, wanted = set(found), set(wanted)
    if found != wanted:
        sys.exit(f"{what}: missing {[*wanted - found]}, stray {[*found - wanted]}")


def tracked(*paths: str) -> list[str]:
    return run("git", "ls-files", "-z", "--", *paths).split("\0")[:-1]


def shipped() -> list[str]:
    """Every file of the two packages, so kernels, templates and py.typed too."""
    return [path.partition("/")[2] for path in tracked(*PACKAGES)]


def check_wheel(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    expect(wheel.name, names, shipped())


def check_sdist(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    expect(sdist.name, names, ["PKG-INFO", *tracked(*PACKAGES, *BESIDE_THE_SOURCE)])


def environment(folder: Path, *requirements: object) -> Path:
    """The folder with the new environment's programs."""
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    run(programs / "python", "-m", "pip", "install", "--no-compile", *requirements, folder=folder)
    return programs


def check_installation(programs: Path, project: Path) -> None:
    opwatch, python = programs / "opwatch", programs / "python"
    shutil.copytree(ROOT / "tests/packaging/project", project)
    listing = "from importlib.metadata import files; print(*files('opwatch'), sep='\\n')"
    files = run(python, "-c", listing, folder=project).splitlines()
    files = [name for name in files if not re.search(r"^\.\.|\.dist-info/|__pycache__", name)]
    expect("the installed files", files, shipped())

    if "backward of aten.sqrt" not in (said := run(opwatch, "demo", folder=project)):
        sys.exit(f"the demo shows no finding:\n{said}")

    # Every built-in plugin and an outside one, beside the user's own monitor.py and plugins/.
    run(opwatch, "run", "-c", "watch.yaml", "train.py", folder=project)
    said = run(opwatch, "report", "run", "--json", "--html", "report.html", folder=project)
    report = json.loads(said)
    expect("the skipped steps", report["skipped_steps"], [2])
    expect("the bad samples", report["first_failure"]["finding"]["samples"], ["9"])
    expect("the warnings", [warning["message"] for warning in report["warnings"]], [])
    for view in "steps", "stats", "quant", "fields", "params":
        said = run(opwatch, "query", "run", f"SELECT step FROM {view}", "--json", folder=project)
        expect(f"the steps in {view}", [row["step"] for row in json.loads(said)], range(4))
    query = "SELECT units FROM events WHERE event = 'dead_units'"
    said = run(opwatch, "query", "run", query, "--json", folder=project)
    expect("the outside plugin's units", [row["units"] for row in json.loads(said)], [8])


def at_their_lowest(requirements: Iterable[str]) -> list[str]:
    return [each.replace(">=", "==") for each in requirements if not each.startswith("torch>")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lowest", action="store_true", help="pin the oldest stated versions")
    lowest = parser.parse_args().lowest
    development = (ROOT / "requirements-dev.txt").read_text(encoding="utf-8").split()
    pins = [next(line for line in development if line.startswith("torch=="))]
    builders = SETTINGS["build-system"]["requires"]
    if lowest:
        project = SETTINGS["project"]
        stated = [*project["dependencies"], *project["optional-dependencies"]["tensorboard"]]
        pins += [*at_their_lowest(stated), *LOWEST_TOOLS]
        builders = at_their_lowest(builders)

    with tempfile.TemporaryDirectory(prefix="opwatch-packaging-") as name:
        scratch = Path(name)
        builder = environment(scratch / "builder", *builders)
        run(builder / "python", "-m", "hatchling", "build", "--directory", scratch)
        (wheel,), (sdist,) = scratch.glob("*.whl"), scratch.glob("*.tar.gz")
        check_wheel(wheel)
        check_sdist(sdist)
        # A copy, since its build writes to its own folder.
        outside = shutil.copytree(ROOT / "examples/dead_units", scratch / "dead_units")
        url = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD').strip()}"
        sources = {"wheel": wheel} if lowest else {"wheel": wheel, "sdist": sdist, "git": url}
        for kind, source in sources.items():
            print(f"Installing from the {kind} ...", flush=True)
            programs = environment(scratch / kind, source, outside, *pins)
            check_installation(programs, scratch / f"{kind}-project")
            if lowest:
                tests = [f"tests/{path}" for path in LOWEST_TESTS]
                print(run(programs / "python", "-m", "pytest", "-q", *tests).splitlines()[-1])
            shutil.rmtree(scratch / kind)  # each holds a copy of torch
    print("Every installation works.")


if __name__ == "__main__":
    main()
