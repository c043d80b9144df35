"""The kernels for CPUs. LLVM compiles them for the processor at hand, with the tools in `jit`."""
