"""From a YAML file or a dict to a validated `RunConfig`. Nothing here imports torch."""

from opwatch.config.load import load_config
from opwatch.config.models import DeviceConfig, PluginEntry, Ragged, RunConfig

__all__ = ["DeviceConfig", "PluginEntry", "Ragged", "RunConfig", "load_config"]
