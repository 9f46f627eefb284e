"""Sends a run's signals to Weights & Biases, MLflow, TensorBoard or a trainer's loggers."""

from opwatch_plugins.loggers.plugin import Loggers

__all__ = ["Loggers"]
