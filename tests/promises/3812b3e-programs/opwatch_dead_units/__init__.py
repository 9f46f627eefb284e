"""An opwatch plugin that counts the units of a layer that never fire."""

from opwatch_dead_units.plugin import DeadUnits

__all__ = ["DeadUnits"]
