"""Turns a kernel into machine code, and keeps that code on disk for the next start."""

import gzip
import hashlib
import os
import threading
import typing
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import llvmlite
import torch
from llvmlite import binding, ir

from motet.kernels.cpu.jit import language
from motet.kernels.cpu.jit.language import F32, I8, I32, I64, Pointer, Value
from motet.kernels.cpu.jit.target import Target

# The types of a kernel's arguments. Each is passed in one 64-bit word.
Int: TypeAlias = Annotated[Value, int]
Float: TypeAlias = Annotated[Value, float]
Floats: TypeAlias = Annotated[Pointer, torch.float32]
Ints: TypeAlias = Annotated[Pointer, torch.int32]
Longs: TypeAlias = Annotated[Pointer, torch.int64]
Bytes: TypeAlias = Annotated[Pointer, torch.uint8]

_ELEMENTS = {torch.float32: F32, torch.int32: I32, torch.int64: I64, torch.uint8: I8}
_LLVM = threading.Lock()


class Kernel:
    """A function `(arguments, task)`, which does one of the tasks that a launch is divided into.

    The annotation of its first parameter is a class, whose own annotations list the arguments.
    """

    def __init__(self, body: Callable[[Any, Value], None]) -> None:
        self.name = body.__name__
        self._body = body
        self._arguments = next(iter(typing.get_type_hints(body).values()))
        hints = typing.get_type_hints(self._arguments, include_extras=True)
        self.parameters: dict[str, Any] = {name: h.__metadata__[0] for name, h in hints.items()}
        """Each argument's kind: `int`, `float`, or the dtype of a tensor."""

    def trace(self, target: Target) -> str:
        """Run the Python function, and give the LLVM code that it has written."""
        module = ir.Module(self.name)
        module.triple = target.triple
        signature = ir.FunctionType(language.VOID, [language.ADDRESS, I64])
        function = ir.Function(module, signature, self.name)
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        builder = ir.IRBuilder(body)
        token = language.TRACING.set((builder, target))
        try:
            self._body(self._unpack(Pointer(function.args[0], I64)), Value(function.args[1]))
        finally:
            language.TRACING.reset(token)
        builder.ret_void()
        return str(module)

    def _unpack(self, words: Pointer) -> Any:
        arguments = self._arguments()
        for index, (name, kind) in enumerate(self.parameters.items()):
            value: Value | Pointer = (word := words[index])
            if kind is float:
                value = word.to(I32).view(F32)
            elif kind is not int:
                value = language.array_at(word, _ELEMENTS[kind])
            setattr(arguments, name, value)
        return arguments


def address_of(kernel: Kernel, target: Target) -> int:
    """Give the address of a kernel's machine code. The first call compiles or loads it."""
    with _LLVM:  # LLVM's context may be used by only one thread at a time.
        return _load(kernel, target)[1]


@cache
def _load(kernel: Kernel, target: Target) -> tuple[binding.ExecutionEngine, int]:
    """Give LLVM's engine and the code's address. The engine owns the code, so it must be kept."""
    code = _object_code(kernel.trace(target), target)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, engine.get_function_address(kernel.name)


def _object_code(source: str, target: Target) -> bytes:
    """Read the cached code, or compile it. gzip's checksum reveals a file that is damaged."""
    identity = source, sorted(target.features), llvmlite.__version__
    path = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.o.gz"
    with suppress(OSError, EOFError, zlib.error):
        if code := gzip.decompress(path.read_bytes()):
            return code
    code = bytes(machine(target).emit_object(optimize(source, target)))
    with suppress(OSError):  # Without a cache, each start takes a few seconds more.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(code))
    return code


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home) / "motet/kernels"


def machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # A virtual machine may hide instruction sets that its processor's name implies, so LLVM is
    # given only the architecture and the list of features.
    cpu = "x86-64" if target.is_x86 else "generic"
    features = ",".join(f"+{name}" for name in sorted(target.features))
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu, features, opt=2, jit=True
    )


def optimize(source: str, target: Target) -> binding.ModuleRef:
    """The kernels are unrolled and vectorised by hand, so LLVM is told to do neither."""
    module, target_machine = binding.parse_assembly(source), machine(target)
    module.data_layout = str(target_machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(target_machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
