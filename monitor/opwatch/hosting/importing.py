"""Imports the class that `use: module:Class` names."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import traceback
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from opwatch.errors import ConfigError
from opwatch.text import did_you_mean

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_packages: dict[Path, str] = {}  # the names that folders off the import path go by


def import_object(target: str, beside: Path | None) -> Any:
    """Look in the folder `beside`, then on the import path, then in the working folder."""
    if not re.fullmatch(f"{_DOTTED}:{_DOTTED}", target) or ".py:" in target:
        meant = re.sub(r"^\./|\.py(?=:)|\s", "", target).replace("/", ".")
        example = meant if re.fullmatch(f"{_DOTTED}:{_DOTTED}", meant) else "my_file:MyPlugin"
        raise ConfigError(f"{target!r} should be a module and a class, like {example}")
    name, _, attributes = target.partition(":")
    importlib.invalidate_caches()  # the file may be newer than this process
    try:
        module = _import(name, beside)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{name} fails to import: {describe_failure(error)}") from error
    if module is None:
        places = [f"in {beside}"] if beside is not None and beside != Path.cwd() else []
        places.append("on the import path or in the working folder")
        raise ConfigError(f"there is no {name.replace('.', '/')}.py {', '.join(places)}")
    try:
        return reduce(getattr, attributes.split("."), module)
    except AttributeError:
        classes = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__.startswith(module.__name__)
        ]
        home = getattr(module, "__file__", None) or name
        raise ConfigError(
            f"{home} has no class {attributes!r}{did_you_mean(attributes, classes)}"
        ) from None


def describe_failure(error: BaseException) -> str:
    """An error in importing a plugin, with the line of the plugin's own code that led to it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{type(error).__name__}: {error.msg} ({error.filename}:{error.lineno})"
    importers = (Path(__file__).parent, Path(importlib.__file__).parent)
    hidden = ("<frozen", *(f"{folder}{os.sep}" for folder in importers))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(hidden)]
    # The innermost line in the plugin's first file says more than one deep inside a library.
    own = [frame for frame in theirs if frame.filename == theirs[0].filename]
    where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def _import(name: str, beside: Path | None) -> ModuleType | None:
    if beside is not None and (file := _file_in(beside, name)):
        return _import_from(beside, name, file)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and imports one that is not
    file = _file_in(Path.cwd(), name)
    return None if file is None else _import_from(Path.cwd(), name, file)


def _file_in(folder: Path, name: str) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next((f for f in (stem / "__init__.py", stem.with_suffix(".py")) if f.is_file()), None)


def _import_from(folder: Path, name: str, file: Path) -> ModuleType:
    """Under its own name only if `import` finds the same file, so that it shadows no module."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and Path(script).resolve() == file.resolve():
        return sys.modules["__main__"]  # importing it would run the training again
    if _is_importable_from(folder, name.partition(".")[0]):
        return importlib.import_module(name)
    package = _packages.setdefault(folder, f"_opwatch_folder_{len(_packages)}")
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    sys.path.append(entry := str(folder))  # for the neighbours that it imports
    try:
        return importlib.import_module(f"{package}.{name}")
    finally:
        sys.path.remove(entry)


def _is_importable_from(folder: Path, top: str) -> bool:
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module that was made by hand has the name
        return False
    homes = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    return any(home and Path(home).resolve().parent == folder.resolve() for home in homes)
