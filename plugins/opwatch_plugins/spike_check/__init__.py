"""Names the samples behind a spike, and warns of divergence, growing logits and starved experts."""

from opwatch_plugins.spike_check.plugin import SpikeCheck

__all__ = ["SpikeCheck"]
