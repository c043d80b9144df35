"""The few operations that every model is built from.

Each is a class in plain torch, which says what it computes and runs on any device. The module
beside it, `*_triton.py`, holds a subclass that computes the same in fused kernels.
"""
