"""The kernels for CPUs. LLVM compiles them for the processor at hand, with the tools in `jit`.

Read `jit/language.py` first, and then `embedding.py`, which is the shortest kernel. Each class
here subclasses one in `kernels/reference/`, which documents its shapes and defines its result.
"""
