"""`opwatch set`: changes a running job's observing plugins, on all ranks at the same step."""
