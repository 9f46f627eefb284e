"""What `KEY=VALUE` means for the plugins of a running job. The command and the job both ask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opwatch.config import PluginEntry
from opwatch.config.load import load_plugins
from opwatch.config.mistakes import Mistakes
from opwatch.config.models import Settings
from opwatch.config.nodes import Node, from_python
from opwatch.config.overrides import apply_override
from opwatch.errors import ConfigError
from opwatch.hosting.registry import Registry

#: The new entry of each plugin that is touched, or None for one that is removed.
Edits = dict[str, PluginEntry | None]


def edit(
    settings: Settings,
    plugins: Mapping[str, Mapping[str, Any]],
    overrides: Sequence[str],
    loaded: Mapping[str, type] | None,
) -> Edits:
    """`plugins` are resolved options. `loaded` has the job's classes by their `use`.

    Without it, a plugin from a file of the job's own is passed over, since it cannot be checked.
    """
    mistakes, registry = Mistakes(), Registry()
    root = before = from_python({"plugins": plugins}, mistakes)
    for override in overrides:
        root = apply_override(root, override, mistakes, option="")
    for name, node in root.value.items():
        if name in registry.installed:
            mistakes.add(node.place, (), f"{name!r} is a plugin; write plugins.{name}")
        elif name != "plugins":
            mistakes.add(node.place, (), "only `plugins` can change while a job runs")
    old, new = before.value["plugins"].value, root.value["plugins"]
    if not isinstance(new.value, dict):
        mistakes.stop(new.place, "name a plugin, like plugins.tensor_stats.every_steps=10")

    removed, touched = [key for key in old if key not in new.value], {}
    for key, node in new.value.items():
        if node is old.get(key):
            continue
        use = _use(key, node)
        if ":" in use and use != plugins.get(key, {}).get("use"):
            problem = "a running job loads no code; `use` can only name an installed plugin"
            mistakes.add(node.value["use"].place if use != key else node.place, (), problem)
        elif twin := next((k for k in old if k != key and k.lower() == key.lower()), None):
            mistakes.add(node.place, (), f"{key!r} and {twin!r} would share a folder")
        elif loaded is not None or ":" not in use:
            touched[key] = node

    def load(use: str) -> type:
        return (loaded or {}).get(use) or registry.load(use)

    entries = load_plugins(replace(new, value=touched), settings, load, mistakes)
    mistakes.raise_if_any()
    for key, entry in entries.items():
        wraps = hasattr(entry.plugin_class, "wrap_batches")  # then making it may wait for peers
        if wraps and getattr(entry.plugin_class, "changes_training", True):
            raise changes_training(key)
    return {**entries, **dict.fromkeys(removed)}


def changes_training(key: str) -> ConfigError:
    return ConfigError(
        f"{key} can change training, so it cannot be added, changed or removed while the job runs"
    )


def _use(key: str, node: Node) -> str:
    given = node.value.get("use") if isinstance(node.value, dict) else None
    return key if given is None else str(given.text or "")
