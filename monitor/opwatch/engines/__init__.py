"""FSDP1 and DeepSpeed, which keep a model's weights and gradients in flat buffers of their own."""
