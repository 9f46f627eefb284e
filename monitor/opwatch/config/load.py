"""Reads, overrides and validates a config, and the options of each plugin that it names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from opwatch.config.default import DEFAULT
from opwatch.config.mistakes import Mistakes
from opwatch.config.models import Handling, PluginEntry, RunConfig, Settings
from opwatch.config.nodes import Node, from_python
from opwatch.config.overrides import apply_override
from opwatch.config.reader import read_file
from opwatch.config.validation import MAPPING, describe, validate
from opwatch.errors import ConfigError
from opwatch.hosting.registry import RESERVED, Registry, checked, options_model

ConfigSource = str | PathLike[str] | Mapping[str, Any] | RunConfig | None
# A key becomes a folder beside the run's .jsonl files.
PLUGIN_KEY = r"^(?!.*\.jsonl$)[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$"


class NoOptions(BaseModel):
    pass


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> RunConfig:
    """The config in a YAML file or a dict, or else the default, after `overrides` like `a.b=c`.

    Raises one `ConfigError` with every mistake in it.
    """
    if isinstance(source, RunConfig):
        return load_config(source.resolved(), overrides) if overrides else source
    mistakes, folder = Mistakes(), None
    if source is None or isinstance(source, Mapping):
        root = from_python(DEFAULT if source is None else source, mistakes)
    elif isinstance(source, str | PathLike):
        root, folder = read_file(Path(source), mistakes), Path(source).absolute().parent
    else:
        raise ConfigError(f"a config is a path or a dict, not {type(source).__name__}")
    if root.value is not None and not isinstance(root.value, dict):
        mistakes.stop(root.place, f"the config should be {MAPPING}, not {describe(root)}")
    for override in overrides:
        root = apply_override(root, override, mistakes)

    sections = dict(root.value or {})
    named = sections.pop("plugins", Node(None))
    registry = Registry()
    for name in sections.keys() & registry.installed.keys() - Settings.model_fields.keys():
        problem = f"{name!r} is a plugin; put it under `plugins:`, as plugins.{name}"
        mistakes.add(sections.pop(name).key_place, (), problem)
    settings = validate(Settings, replace(root, value=sections), (), mistakes, ["plugins"])
    settings = settings or _sound_part(sections)
    plugins = load_plugins(named, settings, partial(registry.load, beside=folder), mistakes)
    mistakes.raise_if_any()
    return RunConfig.model_construct(**dict(settings), plugins=plugins)


def _sound_part(sections: dict[str, Node]) -> Settings:
    """The settings without the mistaken ones, so that plugins can still check their options."""
    sound = {}
    for key in sections.keys() & Settings.model_fields.keys():
        with suppress(ConfigError):
            if alone := validate(Settings, Node({key: sections[key]}), (), Mistakes()):
                sound[key] = getattr(alone, key)
    return Settings.model_construct(**sound)


def load_plugins(
    named: Node, settings: Settings, load: Callable[[str], type], mistakes: Mistakes
) -> dict[str, PluginEntry]:
    if named.value is not None and not isinstance(named.value, dict):
        problem = f"should be a mapping of plugins, like `nan_check:`, not {describe(named)}"
        mistakes.add(named.place, ("plugins",), problem)
        return {}
    entries: dict[str, PluginEntry] = {}
    folders: dict[str, str] = {}
    for key, node in (named.value or {}).items():
        if re.fullmatch(r"[\w.]+:[A-Z]\w*", key):
            problem = f"a class goes under a key of your choice, like `mine: {{use: {key}}}`"
            mistakes.add(node.key_place, ("plugins",), problem)
        elif not re.fullmatch(PLUGIN_KEY, key):
            problem = (
                f"{describe(Node(key))} cannot name a plugin's folder; use up to 64 letters, "
                "digits, _, - and ., starting with a letter or digit and not ending in .jsonl"
            )
            mistakes.add(node.key_place, ("plugins",), problem)
        elif (twin := folders.setdefault(key.lower(), key)) != key:
            problem = f"{key!r} and {twin!r} would share a folder on some file systems"
            mistakes.add(node.key_place, ("plugins",), problem)
        elif entry := _plugin(key, node, settings, load, mistakes):
            entries[key] = entry
    return entries


def _plugin(
    key: str, node: Node, settings: Settings, load: Callable[[str], type], mistakes: Mistakes
) -> PluginEntry | None:
    keys = ("plugins", key)
    given = dict(node.value) if isinstance(node.value, dict) else {}
    use = given.pop("use", Node(key, node.key_place, key))
    own = {name: given.pop(name) for name in Handling.model_fields if name in given}
    handling = validate(Handling, replace(node, value=own), keys, mistakes) or Handling()
    is_class = isinstance(use.value, type)  # only a dict can hold one
    name = f"{use.value.__module__}:{use.value.__qualname__}" if is_class else use.text
    if use.value is None or name is None:
        mistakes.add(use.place, (*keys, "use"), f"should be a plugin's name, not {describe(use)}")
        return None
    try:
        plugin_class = checked(use.value, name) if is_class else load(name)
    except ConfigError as error:
        mistakes.add(use.place, keys, str(error))
        return None
    if node.value is not None and not isinstance(node.value, dict):
        problem = (
            f"should be a mapping of options, not {describe(node)}; leave it empty for the "
            "defaults, or remove the key to go without the plugin"
        )
        mistakes.add(node.place, keys, problem)
        return None
    model = options_model(plugin_class)
    options = validate(
        model or NoOptions, replace(node, value=given), keys, mistakes, RESERVED, {"run": settings}
    )
    return PluginEntry(key, name, plugin_class, options if model else None, handling.on_error)
