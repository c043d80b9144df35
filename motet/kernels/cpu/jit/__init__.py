"""What turns a CPU kernel into machine code, and runs it on all cores. It knows nothing of models.

A kernel is written in `language`, and `compiler` compiles it for a `target`. Its launches are
gathered into a `program`, which the threads of the `team` run in one call.
"""
