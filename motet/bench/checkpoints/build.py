"""Writes a recipe's checkpoint. Its layout is whatever motet's own loader asks for."""

import itertools
import json
import math
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch

from motet.bench.checkpoints import higgs, moss, qwen
from motet.bench.checkpoints.recipe import Part, Recipe
from motet.bench.checkpoints.tokenizer import write_tokenizer
from motet.errors import MotetError
from motet.models import registry
from motet.models.checkpoint import BlankWeights, Shape, Weights
from motet.models.placement import Placement

Layout: TypeAlias = Mapping[str, Shape]

RECIPES = {
    "qwen-0.6b": partial(qwen.recipe, "0b6", "custom_voice"),
    "qwen-1.7b": partial(qwen.recipe, "1b7", "custom_voice"),
    "qwen-0.6b-base": partial(qwen.recipe, "0b6", "base"),
    "qwen-1.7b-base": partial(qwen.recipe, "1b7", "base"),
    "qwen-1.7b-design": partial(qwen.recipe, "1b7", "voice_design"),
    "higgs": partial(higgs.recipe),
    "moss": partial(moss.recipe),
}
_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32"}
_PIECE = 1 << 25  # bytes
_THREADS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True, slots=True)
class _PlacedTensor:
    """A tensor that is yet to be made, and its place in a file."""

    name: str
    shape: Shape
    part: Part
    path: Path
    offset: int


def build(recipe: Recipe, folder: Path) -> None:
    """Write the checkpoint. Its folder appears only when it is complete."""
    if folder.exists():
        raise MotetError(f"{folder} exists already. Remove it, or name another folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".building-", dir=folder.parent) as scratch:
            draft = Path(scratch) / folder.name
            _write_weights(recipe, draft, lay_out(recipe, draft))
            draft.rename(folder)
    except OSError as error:
        raise MotetError(f"Cannot write {folder}: {error}.") from error


def lay_out(recipe: Recipe, folder: Path) -> dict[str, Layout]:
    """Write all but the weights, and find the names and shapes of each part's tensors."""
    for name, config in recipe.configs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(config, indent=1))
    write_tokenizer(folder, recipe.special_tokens, recipe.whole_tokenizer)

    layouts: dict[str, Layout] = {}

    def open_blank(path: Path, device: torch.device) -> Weights:
        part = str(path.resolve().relative_to(folder.resolve()))
        weights = BlankWeights(path, device)
        recipe.parts[part].prepare(weights)
        layouts[part] = weights.shapes
        return weights

    codec = str(folder / recipe.codec_folder) if recipe.codec_folder else None
    source = registry.find(str(folder), codec)
    nowhere = Placement(torch.device("meta"))
    registry.module(source, "model").load(source, nowhere, nowhere, open_blank)
    return layouts


def _write_weights(recipe: Recipe, folder: Path, layouts: Mapping[str, Layout]) -> None:
    needed = sum(
        _size(shape, recipe.parts[name]) for name in layouts for shape in layouts[name].values()
    )
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"it takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    tensors = [
        tensor
        for name, layout in layouts.items()
        for path, shard in _shard(folder / name, layout, recipe.parts[name].shards).items()
        for tensor in _write_header(path, shard, recipe.parts[name])
    ]
    tensors.sort(key=lambda tensor: -math.prod(tensor.shape))  # The largest must not start last.
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(_write_tensor, tensors))


def _shard(folder: Path, layout: Layout, count: int) -> dict[Path, Layout]:
    """Deal the tensors out to files, largest first, and write the index if there are several."""
    if count == 1:
        return {folder / "model.safetensors": layout}
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    by_size = sorted(layout, key=lambda name: -math.prod(layout[name]))
    places = dict(zip(by_size, itertools.cycle(files)))
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    return {folder / file: {n: layout[n] for n in layout if places[n] == file} for file in files}


def _write_header(path: Path, layout: Layout, part: Part) -> list[_PlacedTensor]:
    """Begin a safetensors file. The library would want all of its tensors in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, shape in layout.items():
        starts[name], end = end, end + _size(shape, part)
        span = starts[name], end
        header[name] = {"dtype": _DTYPE_NAMES[part.dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    size = path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, size + end)
    return [_PlacedTensor(name, layout[name], part, path, size + starts[name]) for name in layout]


def _write_tensor(placed: _PlacedTensor) -> None:
    """Make and write one tensor. Each has its own seed, so their order changes nothing."""
    on_gpu = torch.cuda.is_available()
    generator = torch.Generator("cuda" if on_gpu else "cpu")
    generator.manual_seed(zlib.crc32(placed.name.encode()))
    tensor = torch.randn(placed.shape, generator=generator, device=generator.device)
    placed.part.fill(placed.name, tensor)
    data = tensor.to(placed.part.dtype).flatten().view(torch.uint8)
    del tensor
    staging = torch.empty(_PIECE, dtype=torch.uint8, pin_memory=on_gpu)
    with placed.path.open("r+b") as file:
        file.seek(placed.offset)
        for piece in data.split(_PIECE):
            file.write(staging[: len(piece)].copy_(piece).numpy().data)


def _size(shape: Shape, part: Part) -> int:
    return math.prod(shape) * part.dtype.itemsize
