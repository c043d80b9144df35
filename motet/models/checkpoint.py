"""Reads a checkpoint's tensors by name and shape, so that an error can name the wrong tensor."""

import copy
import math
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Self, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from motet.errors import StartupError
from motet.models.source import existing, weight_files

Shape: TypeAlias = tuple[int, ...]


class Weights:
    """The safetensors files of one folder. Every tensor must be taken or skipped by `finish`."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder = folder
        self.device = device
        self.prefix = ""
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, safe_open] = {}
        self._used: set[str] = set()
        self._open()

    def under(self, prefix: str) -> Self:
        """Return a view whose names are relative to `prefix`, which has no dot at its end."""
        view = copy.copy(self)
        view.prefix = f"{self.prefix}{prefix}."
        return view

    def on(self, device: torch.device) -> Self:
        """Return a view whose tensors are loaded onto another device."""
        view = copy.copy(self)
        view.device = device
        return view

    def has(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def shape(self, name: str) -> Shape:
        if not self.has(name):
            raise self._wrong(f"lacks the tensor {self.prefix}{name}")
        return self.shapes[self.prefix + name]

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Load a tensor. The default is float32, so that weights are folded before any rounding."""
        if self.shape(name) != shape:
            found = list(self.shape(name))
            raise self._wrong(f"has {self.prefix}{name} as {found}, not {list(shape)}")
        self._used.add(self.prefix + name)
        return self._read(self.prefix + name).to(self.device).to(dtype)

    def skip(self, name: str, *shape: int) -> None:
        """Accept a tensor of the published layout that serving does not need. It may be absent."""
        self._used.add(self.prefix + name)

    def skip_under(self, prefix: str) -> None:
        self._used.update(n for n in self.shapes if n.startswith(f"{self.prefix}{prefix}."))

    def finish(self) -> None:
        """Refuse the checkpoint if it has a tensor that was neither taken nor skipped."""
        if unexpected := sorted(self.shapes.keys() - self._used):
            more = f" and {len(unexpected) - 1} more" if unexpected[1:] else ""
            raise self._wrong(f"has the unexpected tensor {unexpected[0]}{more}")

    def _open(self) -> None:
        for path in map(existing, weight_files(self.folder)):
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"Cannot read {path}: {error}. Download it again.") from error
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                self._files[name] = file
                self.shapes[name] = tuple(file.get_slice(name).get_shape())

    def _read(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def _wrong(self, fault: str) -> StartupError:
        return StartupError(
            f"The checkpoint in {self.folder} {fault}. It is damaged, or does not match its config."
        )


def count_parameters(folders: Iterable[Path]) -> int:
    """Count the values in the folders' weights, from the files' headers alone."""
    shapes = (Weights(folder, torch.device("cpu")).shapes.values() for folder in folders)
    return sum(math.prod(shape) for shape in chain.from_iterable(shapes))


class BlankWeights(Weights):
    """Opens no file. After a model is loaded from it, `shapes` holds that model's layout.

    Use it with the meta device. If a family reads sizes from its tensors, put those tensors into
    `shapes` first.
    """

    def on(self, device: torch.device) -> Self:
        """A blank tensor has no data to put on another device."""
        return self

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self.shapes.setdefault(self.prefix + name, shape)
        return super().take(name, *shape, dtype=dtype)

    def skip(self, name: str, *shape: int) -> None:
        self.take(name, *shape)

    def _open(self) -> None:
        pass

    def _read(self, name: str) -> Tensor:
        return torch.empty(self.shapes[name], device="meta")


OpenWeights: TypeAlias = Callable[[Path, torch.device], Weights]
