"""Uneven ranks finish together, use every sample once, and get the right gradient."""

from opwatch_plugins.balance.plugin import Balance

__all__ = ["Balance"]
