"""Mathematical functions for kernels. Each works on whole vectors, and passes NaN on.

`minimum` and `maximum` pass on only a NaN in their first argument.
"""

import math
import struct
from collections.abc import Sequence

from motet.kernels.cpu.jit.language import (
    F32,
    I32,
    Operand,
    Value,
    alike,
    call,
    suffix,
    where,
)

ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, and leaves that integer in the low bits."""


def _intrinsic(name: str, *operands: Operand) -> Value:
    values = alike(*operands)
    return call(f"llvm.{name}.{suffix(values[0])}", values[0].ir.type, *values)


def multiply_add(first: Operand, second: Operand, addend: Operand) -> Value:
    return _intrinsic("fmuladd", first, second, addend)


def absolute(x: Value) -> Value:
    return _intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def log(x: Value) -> Value:
    """This calls the C library for each number, so it is slow on vectors."""
    return _intrinsic("log", x)


def minimum(x: Value, limit: Operand) -> Value:
    return where(x > limit, limit, x)


def maximum(x: Value, limit: Operand) -> Value:
    return where(x < limit, limit, x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, whose coefficients begin with the constant term."""
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


def _remainder(x: Value, times: Value, period: float) -> Value:
    """Give `x - times * period`. The period is split in two, since float32 would round it."""
    (high,) = struct.unpack("e", struct.pack("e", period))
    return multiply_add(times, high - period, multiply_add(times, -high, x))


def exp(x: Value) -> Value:
    """This is `2**n * exp(r)` with a small r. It is 0 below -80, and stops growing at 88."""
    bounded = minimum(x, 88.0)
    shifted = multiply_add(bounded, 1 / math.log(2), ROUNDER)
    rest = _remainder(bounded, shifted - ROUNDER, math.log(2))
    power_of_two = ((shifted.view(I32) + 127) << 23).view(F32)
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    return where(x < -80.0, 0.0, series * power_of_two)


def sin_squared(x: Value) -> Value:
    """Its period is π, so the sine's series is needed only from -π/2 to π/2."""
    rest = _remainder(x, _intrinsic("rint", x * (1 / math.pi)), math.pi)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
    sine = rest * _polynomial(rest * rest, series)
    return sine * sine


def silu(x: Value) -> Value:
    return x / (exp(-x) + 1.0)


def gelu(x: Value) -> Value:
    """The error function is formula 7.1.26 of Abramowitz and Stegun, which is exact to 1.5e-7."""
    z = absolute(x) * math.sqrt(0.5)
    t = 1.0 / multiply_add(z, 0.3275911, 1.0)
    series = _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = t * series * exp(-z * z) * 0.5  # the normal distribution's mass beyond |x|
    return x * where(x < 0.0, tail, 1.0 - tail)
