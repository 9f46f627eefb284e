"""opwatch: a plugin-based training monitor for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opwatch.errors import ConfigError, NonFiniteError, OpwatchError, PluginError, SpikeError
from opwatch.hookspec import hookimpl
from opwatch.version import __version__ as __version__

if TYPE_CHECKING:
    from opwatch.analysis.run import load_run
    from opwatch.bundle import load_bundle
    from opwatch.monitor import Monitor
    from opwatch.notebook import start, stop

__all__ = [
    "ConfigError",
    "Monitor",
    "NonFiniteError",
    "OpwatchError",
    "PluginError",
    "SpikeError",
    "hookimpl",
    "load_bundle",
    "load_run",
    "start",
    "stop",
]

# These import torch or DuckDB, which takes time, so they load on first use.
_LAZY = {
    "Monitor": "opwatch.monitor",
    "load_bundle": "opwatch.bundle",
    "load_run": "opwatch.analysis.run",
    "start": "opwatch.notebook",
    "stop": "opwatch.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'opwatch' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
