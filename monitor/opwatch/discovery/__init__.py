"""Finds the models and optimizers of a run."""
