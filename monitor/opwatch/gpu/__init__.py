"""Device facts, the memory budget, and compiling and launching CuPy kernels."""
