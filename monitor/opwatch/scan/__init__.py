"""One-pass tensor scans: CUDA kernels beside their PyTorch reference."""
