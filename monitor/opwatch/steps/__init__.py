"""Step boundaries, skipping, rewinding and agreement between ranks."""
