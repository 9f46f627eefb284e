"""Writes chosen samples' tensors, and parameters, to files."""

from opwatch_plugins.dump.plugin import Dump

__all__ = ["Dump"]
