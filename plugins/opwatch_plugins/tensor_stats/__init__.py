"""Statistics of selected tensors, and early warnings drawn from them."""

from opwatch_plugins.tensor_stats.plugin import TensorStats

__all__ = ["TensorStats"]
