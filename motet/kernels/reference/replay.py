"""Marks a run of kernels that a back end may record once, and then replay in one call."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Replay:
    """Calls a function that only launches kernels and takes views of tensors.

    Each object serves one function, on one thread at a time. Every tensor that differs from call
    to call must be in the arguments, which may be nested in sequences and dataclasses.
    """

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(*arguments)
