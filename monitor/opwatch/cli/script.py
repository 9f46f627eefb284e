"""Runs a script or a module as `python` would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import re
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from opwatch.errors import OpwatchError


@dataclass(frozen=True)
class Script:
    """Finding one sets `sys.argv` and `sys.path`, so that it can import its neighbours."""

    module: ModuleType
    code: CodeType

    @classmethod
    def from_path(cls, path: str, arguments: list[str]) -> Script:
        absolute = Path(path).absolute()
        if not absolute.exists():
            raise OpwatchError(f"cannot run {path}: no such file{_launcher_hint(path)}")
        sys.argv = [path, *arguments]
        lead_path_for(path, is_module=False)
        if importer := pkgutil.get_importer(str(absolute)):  # a folder or a zip file
            if (spec := importer.find_spec("__main__")) is None:
                raise OpwatchError(f"cannot run {path}: it has no __main__.py")
            return cls._from_spec(spec)
        try:
            source = absolute.read_bytes()
        except OSError as error:
            raise OpwatchError(f"cannot run {path}: {error.strerror}") from None
        module = ModuleType("__main__")
        loader = SourceFileLoader("__main__", str(absolute))
        vars(module).update(__file__=str(absolute), __cached__=None, __loader__=loader)
        return cls(module, compile(source, str(absolute), "exec", dont_inherit=True))

    @classmethod
    def from_module(cls, name: str, arguments: list[str]) -> Script:
        sys.argv = ["-m", *arguments]
        lead_path_for(name, is_module=True)
        spec = _find_spec(name)
        if spec.submodule_search_locations is not None:
            spec = _find_spec(f"{name}.__main__")
        sys.argv[0] = spec.origin or name
        return cls._from_spec(spec)

    @classmethod
    def _from_spec(cls, spec: ModuleSpec) -> Script:
        loader: Any = spec.loader
        if (code := loader.get_code(spec.name)) is None:
            raise OpwatchError(f"cannot run {spec.name}: it is not Python code")
        module = importlib.util.module_from_spec(spec)
        module.__name__ = "__main__"
        return cls(module, code)

    def execute(self) -> None:
        """Returns when the script ends well, by `sys.exit(0)` too."""
        vars(self.module).update(__builtins__=builtins, __annotations__={})
        # For good, unlike runpy: exit handlers may still pickle the script's classes.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = self.module
        try:
            exec(self.code, vars(self.module))
        except SystemExit as request:
            if request.code not in (None, 0):
                raise


def print_traceback(error: BaseException) -> None:
    """As Python would, without the frames that launched the script."""
    launcher = f"{Path(__file__).parent}{os.sep}"
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith((launcher, "<frozen")):
        entry = entry.tb_next
    sys.excepthook(type(error), error.with_traceback(entry), entry)


def lead_path_for(script: str, is_module: bool) -> None:
    """Put first on `sys.path` the folder that `python` would."""
    absolute = Path(script).absolute()
    if is_module:
        folder = Path.cwd()
    elif absolute.exists():
        folder = absolute if pkgutil.get_importer(str(absolute)) else absolute.resolve().parent
    else:
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)  # in place of the launcher's own


def _launcher_hint(name: str) -> str:
    """For a whole training command that was pasted behind `opwatch run`."""
    if re.fullmatch(r"python[\d.]*", name):
        return f"; leave out `{name}`, since opwatch takes its place"
    if name == "torchrun":
        return "; put it first: torchrun ... -m opwatch run -c FILE SCRIPT"
    if name == "deepspeed":
        return "; put it first: deepspeed ... --module opwatch run -c FILE SCRIPT"
    if name == "accelerate":
        return "; put it first: accelerate launch ... -m opwatch run -c FILE SCRIPT"
    return ""


def _find_spec(name: str) -> ModuleSpec:
    spec = None
    if all(name.split(".")):
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # a package on the way imports something that is missing
    if spec is None:
        hint = "; leave out -m to run a file" if name.endswith(".py") else ""
        raise OpwatchError(f"cannot run {name}: no such module{hint}")
    return spec
