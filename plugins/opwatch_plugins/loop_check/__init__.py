"""Finds the bugs of a training loop that raise no error and leave every value finite."""

from opwatch_plugins.loop_check.plugin import LoopCheck

__all__ = ["LoopCheck"]
