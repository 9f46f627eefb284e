"""Sets up .venv in this clone, then runs something in it. Needs only Python 3.11 or newer.

python3 scripts/dev.py demo
python3 scripts/dev.py install
python3 scripts/dev.py test [PYTEST ARGS...]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
REQUIREMENTS = ROOT / "requirements-dev.txt"
WITHOUT_DEPENDENCIES = ROOT / "requirements-dev-no-deps.txt"


def python(*arguments: object) -> None:
    path = f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(BIN / "python"), *map(str, arguments)]
    if status := subprocess.call(command, cwd=ROOT, env=os.environ | {"PATH": path}):
        sys.exit(status)


def install(purpose: str, *pip_calls: list[object]) -> None:
    """Once, and again whenever the requirements change."""
    wanted = (ROOT / "pyproject.toml", REQUIREMENTS, WITHOUT_DEPENDENCIES)
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in wanted)).hexdigest()
    stamp = VENV / f"installed-{purpose}-{digest[:16]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV} ...", flush=True)
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    for arguments in pip_calls:
        python("-m", "pip", "install", *arguments)
    for outdated in VENV.glob(f"installed-{purpose}-*"):
        outdated.unlink()
    stamp.touch()


def main(command: str = "", *arguments: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"opwatch needs Python 3.11 or newer; this is {sys.version.split()[0]}")
    if command == "demo":
        install("demo", ["--editable", ".", "--constraint", REQUIREMENTS])
        python("-m", "opwatch", "demo", *arguments)
    elif command in ("install", "test"):
        install(
            "test",
            ["--editable", ".", "--requirement", REQUIREMENTS],
            ["--no-deps", "--requirement", WITHOUT_DEPENDENCIES],
        )
        if command == "test":
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
            python("-m", "pytest", "-n", "auto", "--maxprocesses=4", "--dist=loadfile", *arguments)
    else:
        print(__doc__, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
