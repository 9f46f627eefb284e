# Name bad samples, explain spikes, and warn of a divergence.
plugins:
  spike_check: {action: warn}
