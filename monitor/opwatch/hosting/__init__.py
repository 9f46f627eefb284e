"""Finds, isolates and calls plugins."""
