"""Selectors, and the watching and replacing of the tensors that they pick."""
