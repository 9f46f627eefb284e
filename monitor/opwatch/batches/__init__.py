"""Batches: their fields and samples, and their way from the loader to the loop."""
