"""The kernels for Hopper GPUs (H100, H200), written in CUDA C++ and compiled by NVRTC.

They use what Triton cannot express: clusters of blocks that read each other's shared memory,
loads that start before a kernel's input exists, and tensor cores that read at any row offset.
"""
