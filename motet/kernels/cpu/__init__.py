"""The kernels that are tuned for CPUs."""
