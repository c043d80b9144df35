"""The small language that CPU kernels are written in.

A kernel is a Python function that runs once, when it is compiled. Its values stand for numbers
that are not known yet, and each operation on them adds an instruction to an LLVM function:

    for row in span(rows):                  # a loop in the machine code
        for part in vectors(width):         # a loop over whole vectors, and then over the rest
            out[part] = x[part] * scale     # vector instructions

Python's own `if` and `range` act at compile time, so they choose code and unroll it. Use `when`,
`span` and `Variable` for what is decided at run time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from motet.kernels.cpu.jit.target import Target

Type: TypeAlias = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, ADDRESS, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()

Operand: TypeAlias = "Value | float"

TRACING: ContextVar[tuple[ir.IRBuilder, Target]] = ContextVar("tracing")
"""The function that is being written, and the processor that it is for. `compiler` sets it."""


def builder() -> ir.IRBuilder:
    return TRACING.get()[0]


def target() -> Target:
    return TRACING.get()[1]


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = alike(self, other)
        instruction = getattr(builder(), on_floats if left.is_float else on_integers)
        return Value(instruction(left.ir, right.ir))

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = alike(self, other)
        compare = builder().fcmp_ordered if left.is_float else builder().icmp_signed
        return Value(compare(sign, left.ir, right.ir))

    return apply


class Value:
    """A number or a vector of numbers. Any comparison with NaN is false.

    Integers are signed, but `//`, `%` and `>>` read them as unsigned.
    """

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int = value.type.count if is_vector else 0
        self.element: Type = value.type.element if is_vector else value.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    equals, differs_from = _comparison("=="), _comparison("!=")

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.element) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.element) / self

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known at compile time. Use `when` or `where`.")

    def to(self, element: Type) -> "Value":
        """Convert each number. A float can only be made wider."""
        if element == self.element:
            return self
        if not isinstance(element, ir.IntType):
            convert = builder().fpext if self.is_float else builder().sitofp
        else:
            convert = builder().sext if element.width > self.element.width else builder().trunc
        return Value(convert(self.ir, shaped(element, self.lanes)))

    def view(self, element: Type) -> "Value":
        """Read the same bits as numbers of another type."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return Value(builder().bitcast(self.ir, shaped(element, lanes)))

    def spread(self, lanes: int) -> "Value":
        """Repeat a number in every lane of a vector."""
        blank = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        return Value(builder().insert_element(blank, self.ir, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], following: "Value | None" = None) -> "Value":
        """Make a vector of these lanes. Those of `following` are numbered after this one's."""
        other = self if following is None else following
        indices = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Value(builder().shuffle_vector(self.ir, other.ir, indices))

    def halves(self) -> "tuple[Value, Value]":
        return self.pick(range(self.lanes // 2)), self.pick(range(self.lanes // 2, self.lanes))

    def then(self, following: "Value") -> "Value":
        """Join two vectors of one length."""
        return self.pick(range(2 * self.lanes), following)

    def reduce(self, combine: "Callable[[Value, Value], Value]" = __add__) -> "Value":
        """Combine the lanes into one number. By default, this adds them up."""
        if self.lanes == 1:
            return Value(builder().extract_element(self.ir, I32(0)))
        return combine(*self.halves()).reduce(combine)


def shaped(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes) if lanes else element


def _bits(element: Type) -> int:
    bits: int = {F16: 16, F32: 32}.get(element) or element.width
    return bits


def constant(number: Operand, element: Type = None) -> Value:
    """Make a Python number a value, by default an int64 or a float32. A value stays as it is."""
    if isinstance(number, Value):
        return number
    return Value(ir.Constant(element or (F32 if isinstance(number, float) else I64), number))


def zeros(element: Type = F32, lanes: int = 0) -> Value:
    """Make a vector of zeros, by default of the target's width."""
    return Value(ir.Constant(ir.VectorType(element, lanes or target().width), None))


def alike(*operands: Operand) -> list[Value]:
    """Give Python numbers the type of the values beside them, and spread numbers over vectors."""
    element = next((each.element for each in operands if isinstance(each, Value)), None)
    values = [constant(each, element) for each in operands]
    lanes = max(value.lanes for value in values)
    return [value if value.lanes == lanes else value.spread(lanes) for value in values]


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = alike(chosen, otherwise)
    if condition.lanes and not first.lanes:
        first, second = first.spread(condition.lanes), second.spread(condition.lanes)
    return Value(builder().select(condition.ir, first.ir, second.ir))


def call(name: str, result: Type, *arguments: "Value | Pointer") -> Value:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    module, values = builder().module, [argument.ir for argument in arguments]
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [value.type for value in values]), name)
    return Value(builder().call(module.globals[name], values))


def settled(value: Value) -> Value:
    """Give a vector of 32-bit numbers unchanged, but make LLVM finish it here, in registers.

    In an unrolled loop, LLVM would otherwise begin later steps early and run out of registers.
    """
    if value.lanes > target().register_lanes:
        first, second = value.halves()
        return settled(first).then(settled(second))
    if not (target().is_x86 or target().is_arm):
        return value
    constraints = ("=v" if target().is_x86 else "=w") + ",0,~{memory}"
    signature = ir.FunctionType(value.ir.type, [value.ir.type])
    return Value(builder().asm(signature, "", constraints, [value.ir], side_effect=True))


def suffix(value: Value) -> str:
    """Name a value's type as the names of intrinsics do, such as `v16f32`."""
    return f"v{value.lanes}" * bool(value.lanes) + str(value.element.intrinsic_name)


@dataclass(frozen=True)
class Part:
    """The elements of an array that one vector holds. Lanes outside `mask` are read as zeros."""

    start: Operand
    lanes: int
    mask: Value | None = None


class Pointer:
    """An array. Index it with a number for an element, or with a `Part` for a vector.

    A single integer is read as an int64, so that it can be used as an index.
    """

    def __init__(self, value: ir.Value, element: Type) -> None:
        self.ir = value
        self.element = element

    def __add__(self, offset: Operand) -> "Pointer":
        moved = builder().gep(self.ir, [constant(offset).ir], source_etype=self.element)
        return Pointer(moved, self.element)

    def __getitem__(self, at: "Operand | Part") -> Value:
        if not isinstance(at, Part):
            value = Value(builder().load((self + at).ir, typ=self.element))
            return value if value.is_float else value.to(I64)
        first, blank = self + at.start, zeros(self.element, at.lanes)
        if at.mask is None:
            return Value(builder().load(first.ir, typ=blank.ir.type, align=1))
        return call(f"llvm.masked.load.{suffix(blank)}.p0", blank.ir.type, first, at.mask, blank)

    def __setitem__(self, at: "Operand | Part", number: Operand) -> None:
        value = constant(number, self.element).to(self.element)
        if not isinstance(at, Part):
            builder().store(value.ir, (self + at).ir)
            return
        first, value = self + at.start, value if value.lanes else value.spread(at.lanes)
        if at.mask is None:
            builder().store(value.ir, first.ir, align=1)
        else:
            call(f"llvm.masked.store.{suffix(value)}.p0", VOID, value, first, at.mask)

    @property
    def is_given(self) -> Value:
        """Whether this argument is a tensor, and not None."""
        return Value(builder().ptrtoint(self.ir, I64)).differs_from(0)

    def view(self, element: Type) -> "Pointer":
        return Pointer(self.ir, element)

    def prefetch(self) -> None:
        """Start to bring this address into the cache. It need not be valid."""
        read, second_level, data = (constant(number, I32) for number in (0, 2, 1))
        call("llvm.prefetch.p0", VOID, self, read, second_level, data)


def array_at(address: Value, element: Type) -> Pointer:
    return Pointer(builder().inttoptr(address.ir, ADDRESS), element)


def local_array(element: Type, count: int = 1) -> Pointer:
    """Make an array on the stack."""
    with builder().goto_entry_block():
        memory = builder().alloca(element, count)
    memory.type, memory.align = ADDRESS, 64
    return Pointer(memory, element)


class Variable:
    """A value that a loop or a branch can change. LLVM keeps it in a register."""

    def __init__(self, first: Operand) -> None:
        self._memory = local_array(constant(first).ir.type)
        self.value = constant(first)

    @property
    def value(self) -> Value:
        return Value(builder().load(self._memory.ir, typ=self._memory.element))

    @value.setter
    def value(self, value: Operand) -> None:
        builder().store(constant(value, self._memory.element).ir, self._memory.ir)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, end)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(end)


def span(stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
    """Loop as `range` does, but at run time. Python runs the loop's body once."""
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def vectors(count: Value, lanes: int = 0) -> Iterator[Part]:
    """Loop over `count` elements. Python runs the body twice: for whole vectors, and the rest."""
    lanes = lanes or target().width
    whole = count - count % lanes
    for start in span(whole, step=lanes):
        yield Part(start, lanes)
    with when(whole < count):
        yield Part(whole, lanes, lane_numbers(lanes) < (count - whole).to(I32))


def lane_numbers(lanes: int) -> Value:
    return Value(ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))
