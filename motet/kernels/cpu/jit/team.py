"""The threads that run programs. They stay in machine code, so they never need the interpreter.

A program is a list of launches, and a launch is a number of tasks. The calling thread and its
helpers each take the next free task, and go on to the next launch when all tasks are done. No
thread waits for another to arrive, so a helper delays the caller only once it has joined in.

The step and the codec may each run a program at the same time. A helper then sleeps in place of
the second caller, so that no more threads are running than the team has cores.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from motet.kernels.cpu.jit import target as targets
from motet.kernels.cpu.jit.compiler import Int, Kernel, Longs, address_of
from motet.kernels.cpu.jit.language import (
    ADDRESS,
    I8,
    I32,
    I64,
    VOID,
    Operand,
    Pointer,
    Value,
    Variable,
    array_at,
    builder,
    call,
    constant,
    local_array,
    repeat_while,
    span,
    target,
    when,
    where,
)

LINE = 8
"""The 64-bit words in a cache line. Words that threads write to get a line of their own."""

# A launch is a header of one line, and then its kernel's arguments. The header holds the launch's
# length in words, the kernel's address, the number of tasks, and how many of them have been taken
# and done. A length of 0 ends a program.
LENGTH, CODE, TASKS, TAKEN, DONE = range(5)

# The team's state: how many threads are running and may run, then a line for each seat. A seat
# holds the address of a program that wants help, and counts the helpers that are looking at it.
RUNNING, SIZE = range(2)
PROGRAM, VISITORS = range(2)
SEATS = 2
CLOSING = -1
"""In place of a program, this keeps new helpers and callers off a seat until its helpers leave."""

IDLE_TURNS = 10_000
"""How often a helper looks for a program before it sleeps. This takes a few tenths of a
millisecond, which bridges the Python code between two programs of a step."""
TURNS_PER_YIELD = 128


class _Team:
    state: Longs
    wait_on: Int
    wake_with: Int
    """The two ends of a pipe. A helper sleeps in `read`, and each byte wakes one helper."""


def _read(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.ir, "seq_cst", 8, typ=I64))


def _update(word: Pointer, operation: str, operand: Operand) -> Value:
    """Change a word atomically, and give its old value."""
    return Value(builder().atomic_rmw(operation, word.ir, constant(operand).ir, "seq_cst"))


def _replace(word: Pointer, expected: Operand, new: Operand) -> Value:
    """Set a word if it has the expected value, and say whether it had."""
    pair = builder().cmpxchg(word.ir, constant(expected).ir, constant(new).ir, "seq_cst")
    return Value(builder().extract_value(pair, 1))


@contextmanager
def _spin_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Loop gently. The core is offered to other threads, since the awaited one may need it."""
    turns = Variable(0)
    with repeat_while(condition):
        yield
        turns.value += 1
        if target().is_x86:
            call("llvm.x86.sse2.pause", VOID)
        with when((turns.value % TURNS_PER_YIELD).equals(0)):
            call("sched_yield", I32)


def _work(program: Value, may_go_on: Callable[[Pointer], Value]) -> None:
    """Do a program's tasks until its end, or until `may_go_on(launch)` is false."""
    at, working = Variable(program), Variable(constant(1) > 0)
    with repeat_while(lambda: working.value & (array_at(at.value, I64)[LENGTH] > 0)):
        launch = array_at(at.value, I64)
        tasks = launch[TASKS]
        with (
            _spin_while(lambda: working.value & (_read(launch + DONE) < tasks)),
            repeat_while(lambda: working.value & (_read(launch + TAKEN) < tasks)),
        ):
            working.value = may_go_on(launch)
            with when(working.value):
                _do_next_task(launch, tasks)
        at.value += launch[LENGTH] * 8


def _do_next_task(launch: Pointer, tasks: Value) -> None:
    task = _update(launch + TAKEN, "add", 1)
    with when(task < tasks):
        signature = ir.FunctionType(VOID, [ADDRESS, I64]).as_pointer()
        kernel = builder().inttoptr(launch[CODE].ir, signature)
        builder().call(kernel, [(launch + LINE).ir, task.ir])
        _update(launch + DONE, "add", 1)


@Kernel
def _lead(team: _Team, program: Value) -> None:
    """Run a program on the calling thread. If a seat is free, offer it there to the helpers."""

    def wake_helpers(launch: Pointer) -> Value:
        """Wake one helper if a core is free. The result is always true: the caller never stops."""
        running = _read(team.state + RUNNING)
        has_room = (running < team.state[SIZE]) & (launch[TASKS] > 1)
        with when(has_room), when(_replace(team.state + RUNNING, running, running + 1)):
            byte = local_array(I8)
            byte[0] = 0
            call("write", I64, team.wake_with.to(I32), byte, constant(1))
        return constant(1) > 0

    _update(team.state + RUNNING, "add", 1)
    taken = Variable(0)  # the offset of this program's seat, or 0 if it has none
    for line in span((SEATS + 1) * LINE, start=LINE, step=LINE):
        with when(taken.value.equals(0)):
            taken.value = where(_replace(team.state + line + PROGRAM, 0, program), line, 0)
    _work(program, wake_helpers)
    with when(taken.value > 0):
        seat = team.state + taken.value
        _update(seat + PROGRAM, "xchg", CLOSING)
        with _spin_while(lambda: _read(seat + VISITORS) > 0):
            pass  # Wait for the helpers to leave, because the caller then frees the program.
        _update(seat + PROGRAM, "xchg", 0)
    _update(team.state + RUNNING, "sub", 1)


@Kernel
def _help(team: _Team, index: Value) -> None:
    """Sleep, help until there is no more to do, and sleep again. This never returns."""

    def is_needed(_: Pointer | None = None) -> Value:
        return _read(team.state + RUNNING) <= team.state[SIZE]

    with repeat_while(lambda: constant(1) > 0):
        awake = Variable(call("read", I64, team.wait_on.to(I32), local_array(I8), constant(1)) > 0)
        idle = Variable(0)
        with _spin_while(lambda: awake.value):
            seat = team.state + ((index + idle.value) % SEATS + 1) * LINE
            idle.value += 1
            with when(_read(seat + PROGRAM) > 0):
                _update(seat + VISITORS, "add", 1)
                # Read the seat again: the program is safe only once this visit has been counted.
                with when((program := _read(seat + PROGRAM)) > 0):
                    _work(program, is_needed)
                _update(seat + VISITORS, "sub", 1)
                idle.value = 0
            running = _read(team.state + RUNNING)
            with when((running > team.state[SIZE]) | (idle.value > IDLE_TURNS)):
                awake.value = ~_replace(team.state + RUNNING, running, running - 1)


_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class Team:
    """The threads that share programs. Until `resize` adds helpers, each caller works alone."""

    def __init__(self) -> None:
        self._state = np.zeros((SEATS + 1) * LINE, np.int64)
        self._state[SIZE] = 1
        self._arguments = (ctypes.c_int64 * 3)(self._state.ctypes.data, *os.pipe())
        self._lead = _ENTRY(address_of(_lead, targets.host()))
        self._helpers = 0

    @property
    def size(self) -> int:
        return int(self._state[SIZE])

    def resize(self, threads: int) -> None:
        """Set how many threads may run at once, the callers included."""
        for index in range(self._helpers, threads - 1):
            threading.Thread(target=self._help, args=(index,), daemon=True).start()
            self._helpers += 1
        self._state[SIZE] = threads

    def run(self, program: NDArray[np.int64]) -> None:
        """Return when the program is done. Its counters must be zero, and are used up."""
        self._lead(self._arguments, program.ctypes.data)

    def _help(self, index: int) -> None:
        _ENTRY(address_of(_help, targets.host()))(self._arguments, index)
