"""Launches kernels: one at a time, or many in one call by replaying a recording of them."""

import math
import struct
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from motet.kernels.cpu.jit import target
from motet.kernels.cpu.jit.compiler import Kernel, address_of
from motet.kernels.cpu.jit.functions import minimum
from motet.kernels.cpu.jit.language import Value, span
from motet.kernels.cpu.jit.team import LINE, Team
from motet.kernels.reference.replay import Replay, Result

TASKS_PER_THREAD = 4
"""With several tasks each, the threads end together even if one of them starts late."""
LEAST_TASK_WORK, MOST_TASK_WORK = 1 << 16, 1 << 23
"""In multiply-adds. A smaller task is not worth handing to another core. A larger one would keep
a helper for long after the other program has begun to need its core."""

_RECORDING: ContextVar["_Recording | None"] = ContextVar("recording", default=None)


@cache
def team() -> Team:
    """Give the one team of this process."""
    return Team()


def items_per_task(items: int, work_each: int) -> int:
    """Say how many of a launch's items one task should take."""
    even = math.ceil(items / (team().size * TASKS_PER_THREAD))
    return max(min(even, MOST_TASK_WORK // work_each), math.ceil(LEAST_TASK_WORK / work_each))


def items_of_task(task: Value, task_items: Value, items: Value) -> Iterator[Value]:
    """In a kernel, loop over one task's share of the items. The last task may have fewer."""
    return span(minimum((task + 1) * task_items, items), start=task * task_items)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Make a tensor for a kernel to write. In a recording, it is only a place in the workspace."""
    if recording := _RECORDING.get():
        return recording.empty(shape, dtype)
    return torch.empty(shape, dtype=dtype)


def launch(kernel: Kernel, tasks: int, **arguments: Tensor | float | None) -> None:
    """Run a kernel's tasks, or add them to the recording. An argument that is left out is 0."""
    assert arguments.keys() <= kernel.parameters.keys()
    recording = _RECORDING.get()
    length = LINE + math.ceil(len(kernel.parameters) / LINE) * LINE
    words = [length, address_of(kernel, target.host()), tasks, *[0] * (LINE - 3)]
    for name, kind in kernel.parameters.items():
        value = arguments.get(name)
        if isinstance(value, Tensor):
            assert value.dtype == kind, f"{name} is {value.dtype}"
            assert value.stride(-1) == 1 or value.shape[-1] == 1, f"{name} has a strided last axis"
            words.append(recording.locate(value, len(words)) if recording else value.data_ptr())
        elif kind is float:
            words.append(struct.unpack("i", struct.pack("f", value or 0))[0])
        else:
            words.append(int(value or 0))
    words += [0] * (length - len(words))
    if recording:
        recording.words += words
    else:
        team().run(np.array([*words, 0], np.int64))


class _Recording:
    """The launches that a function makes, noted while it runs on tensors that have no memory.

    Each address is kept as an offset from a base. Base 0 is the workspace, where the tensors
    between the kernels lie, and the other bases are the function's inputs.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.words: list[int] = []
        self.workspace_bytes = 0
        self._places: dict[int, tuple[int, int]] = {}  # base and offset, by the id of a storage
        self._free: dict[int, list[int]] = {}  # offsets in the workspace, by size
        self._relative: list[tuple[int, int]] = []  # the index of a word, and its base
        self._constants: list[Tensor] = []
        inputs: list[Tensor] = []

        def stand_in(tensor: Tensor) -> Tensor:
            shape, strides = tensor.shape, tensor.stride()
            inputs.append(torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta"))
            self._places[id(inputs[-1].untyped_storage())] = len(inputs), 0
            return inputs[-1]

        token = _RECORDING.set(self)
        try:
            self._result = function(*_replace_tensors(arguments, stand_in))
        finally:
            _RECORDING.reset(token)
        self._template = np.array([*self.words, 0], np.int64)
        self._indices, self._bases = np.array(self._relative).T
        self.words, self._relative = [], []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Reserve a place in the workspace, and give a tensor without memory that stands for it.

        Launches run in order, so the place is free again once Python has dropped the tensor.
        """
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        size = math.ceil(tensor.nbytes / 64) * 64
        if not (free := self._free.setdefault(size, [])):
            free.append(self.workspace_bytes)
            self.workspace_bytes += size
        storage, offset = tensor.untyped_storage(), free.pop()
        self._places[id(storage)] = 0, offset
        weakref.finalize(storage, free.append, offset)
        weakref.finalize(storage, self._places.pop, id(storage))
        return tensor

    def locate(self, tensor: Tensor, word: int) -> int:
        """Give the address or offset that stands for a tensor in this word of the next launch."""
        if not tensor.is_meta:
            self._constants.append(tensor)
            return tensor.data_ptr()
        base, offset = self._place(tensor)
        self._relative.append((len(self.words) + word, base))
        return offset

    def run(self, workspace: Tensor, inputs: Sequence[Tensor]) -> Any:
        """Replay the launches on these inputs, and copy the results out of the workspace."""
        bases = np.array([tensor.data_ptr() for tensor in (workspace, *inputs)], np.int64)
        words = self._template.copy()
        words[self._indices] += bases[self._bases]
        team().run(words)

        def copy_out(result: Tensor) -> Tensor:
            base, offset = self._place(result)
            assert base == 0, "a replayed function must not return its input"
            values = workspace[offset:].view(result.dtype)
            return values.as_strided(result.shape, result.stride()).clone()

        return _replace_tensors(self._result, copy_out)

    def _place(self, tensor: Tensor) -> tuple[int, int]:
        place = self._places.get(id(tensor.untyped_storage()))
        assert place, "a replayed function may use only kernels and views"
        return place[0], place[1] + int(tensor.storage_offset()) * tensor.itemsize


class CompiledReplay(Replay):
    """Records the function once for each shape of its arguments. Later calls skip its Python."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._workspace = torch.empty(0, dtype=torch.uint8)

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if _RECORDING.get():
            return function(*arguments)  # Its launches join those of the function that calls it.
        inputs: list[Tensor] = []
        key = _signature(arguments, inputs)
        if not (recording := self._recordings.get(key)):
            recording = self._recordings[key] = _Recording(function, arguments)
        if len(self._workspace) < recording.workspace_bytes:
            self._workspace = torch.empty(recording.workspace_bytes, dtype=torch.uint8)
        return cast(Result, recording.run(self._workspace, inputs))


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """Describe all that a recording depends on, and gather the tensors in order."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple([_signature(item, tensors) for item in value])
    if is_dataclass(value):
        return _signature([getattr(value, name) for name in value.__dataclass_fields__], tensors)
    return value


def _replace_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copy a nested value with each tensor changed, in the order that `_signature` finds them."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        make = getattr(value, "_make", tuple)  # A named tuple keeps its type.
        return make(_replace_tensors(item, change) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        names = value.__dataclass_fields__
        return replace(value, **{n: _replace_tensors(getattr(value, n), change) for n in names})
    return value
