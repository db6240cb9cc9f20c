"""The kernels that only a backward pass has."""
