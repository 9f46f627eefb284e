"""From a YAML file or a dict to a validated `RunConfig`. Nothing here imports torch."""

from opwatch.config.load import ConfigSource, load_config
from opwatch.config.models import DeviceConfig, PluginEntry, Ragged, RunConfig

__all__ = ["ConfigSource", "DeviceConfig", "PluginEntry", "Ragged", "RunConfig", "load_config"]
