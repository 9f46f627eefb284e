"""Finds plugins in the entry-point group `opwatch`, and imports only those that are asked for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from opwatch import hookspec
from opwatch.errors import ConfigError
from opwatch.hosting.importing import describe_failure, import_object
from opwatch.text import did_you_mean, nearest

GROUP = "opwatch"
#: The keys beside a plugin's options that are the monitor's own.
RESERVED = ("use", "on_error")
HOOKS = {
    name: list(inspect.signature(spec).parameters)
    for name, spec in vars(hookspec).items()
    if inspect.isfunction(spec) and spec.__module__ == hookspec.__name__
}


@dataclass(frozen=True)
class Installed:
    """An entry point, not yet imported."""

    entry: metadata.EntryPoint
    package: str
    version: str

    def __str__(self) -> str:
        return f"{self.package} {self.version} ({self.entry.value})"


class Registry:
    """The plugins that are installed at the moment when it is made."""

    def __init__(self) -> None:
        self.installed: dict[str, list[Installed]] = {}
        for plugin in _scan():
            claims = self.installed.setdefault(plugin.entry.name, [])
            # A package can lie on the path twice. The first is the one that Python imports.
            if all(plugin.package != claim.package for claim in claims):
                claims.append(plugin)

    def load(self, name: str, beside: Path | None = None) -> type:
        """Import and check a plugin's class. `beside` is where to look first for `module:Class`."""
        if ":" in name:
            return checked(import_object(name, beside), name)
        if name not in self.installed:
            hint = did_you_mean(name, sorted(self.installed))
            if "." in name:
                hint = "; to load a class from a file, write `use: my_file:MyPlugin`"
            raise ConfigError(f"no plugin named {name!r} is installed{hint}")
        plugin, *rivals = self.installed[name]
        if rivals:
            packages = " and ".join(map(str, self.installed[name]))
            raise ConfigError(
                f"{packages} each claim the plugin name {name!r}; uninstall one, or pick one with "
                f"a line like `use: {plugin.entry.value}`"
            )
        try:
            loaded = plugin.entry.load()
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"the plugin {name!r} of {plugin} fails to import: {describe_failure(error)}"
            ) from error
        return checked(loaded, f"the plugin {name!r} of {plugin}")


def checked(candidate: Any, name: str) -> type:
    """`candidate`, if it is a sound plugin class."""
    if not isinstance(candidate, type):
        raise ConfigError(f"{name} is not a class")
    _check_construction(candidate)
    check_hooks(candidate)
    return candidate


def options_model(plugin_class: type) -> type[BaseModel] | None:
    """A plugin's `Config`, if it takes options."""
    return getattr(plugin_class, "Config", None)


def check_hooks(plugin_class: type) -> None:
    """Refuse a class with a hook that would never fire, or could not be called."""
    problems = [
        f"{plugin_class.__name__}.{name} {problem}"
        for name, method in inspect.getmembers(plugin_class, inspect.isroutine)
        for problem in _method_problems(plugin_class, name, method)
    ]
    marked = set(_marked_hooks(plugin_class))
    if "before_write" in marked and "on_op" not in marked:
        problems.append(f"{plugin_class.__name__}.before_write would never be called without on_op")
    if problems:
        raise ConfigError("\n".join(problems))


def _marked_hooks(plugin_class: type) -> Iterator[str]:
    for name, method in inspect.getmembers(plugin_class, inspect.isroutine):
        if (marking := getattr(method, f"{GROUP}_impl", None)) is not None:
            yield marking.get("specname") or name


def _scan() -> Iterator[Installed]:
    for package in metadata.distributions():
        try:
            entries = package.entry_points.select(group=GROUP)
            yield from (Installed(entry, package.name, package.version) for entry in entries)
        except Exception:  # one package's damaged metadata must not hide the others
            continue


def _check_construction(plugin_class: type) -> None:
    name, model = plugin_class.__name__, options_model(plugin_class)
    if model is not None and not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ConfigError(f"{name}.Config must be a subclass of pydantic.BaseModel")
    for option, field in ({} if model is None else model.model_fields).items():
        if (key := field.alias or option) in RESERVED:
            raise ConfigError(f"{name}.Config cannot have the option {key!r}, which is opwatch's")
    try:
        inspect.signature(plugin_class).bind("config", "context")
    except TypeError:
        raise ConfigError(f"{name} needs `def __init__(self, config, context)`") from None


def _method_problems(plugin_class: type, name: str, method: Any) -> Iterator[str]:
    marking = getattr(method, f"{GROUP}_impl", None)
    if marking is None:
        inherited_from_torch = (getattr(method, "__module__", None) or "").startswith("torch.")
        if name in HOOKS and not inherited_from_torch:
            yield "would never be called; mark it with @opwatch.hookimpl"
        elif name.startswith("on_"):
            absent = [hook for hook in HOOKS if not hasattr(plugin_class, hook)]
            if hook := nearest(name, absent, cutoff=0.9):
                yield f"would never be called; did you mean {hook!r}, with @opwatch.hookimpl?"
        return
    hook = marking.get("specname") or name
    if hook not in HOOKS:
        if not marking.get("optionalhook"):
            yield f"is not a hook; did you mean {nearest(hook, HOOKS, cutoff=0)!r}?"
        return
    if marking.get("wrapper") or marking.get("hookwrapper"):
        yield "is a wrapper, but hooks are plain calls"
    if inspect.iscoroutinefunction(method):
        yield "is async, but hooks are plain calls"
    parameters = list(inspect.signature(method).parameters.values())
    if inspect.isfunction(inspect.getattr_static(plugin_class, name)):
        if not parameters or parameters[0].name in HOOKS[hook]:
            yield "lacks `self`"
        parameters = parameters[1:]
    yield from _argument_problems(hook, parameters)


def _argument_problems(hook: str, parameters: list[inspect.Parameter]) -> Iterator[str]:
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        required = parameter.default is parameter.empty
        if parameter.name not in HOOKS[hook]:
            if required:
                hint = did_you_mean(parameter.name, HOOKS[hook]) or "; it passes nothing"
                yield f"takes {parameter.name!r}, which the hook does not pass{hint}"
        elif not required or parameter.kind is parameter.KEYWORD_ONLY:
            yield f"would not be given {parameter.name!r}; make it positional, without a default"
