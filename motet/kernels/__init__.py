"""The few operations that every model is built from.

Each is a class in `reference`, which says in plain torch what it computes. `cuda` and `cpu` hold
subclasses that compute the same results faster.
"""
