"""Says where a checkpoint's files are, and reads its JSON files."""

import filecmp
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from motet.errors import StartupError


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    """What the API calls it: by default the hub name, or a local folder's last component."""
    model_type: str
    folder: Path
    codec_folder: Path | None = None
    """This is set only for a family whose codec is published separately."""

    @property
    def weight_folders(self) -> list[Path]:
        """The model's folder, and its codec's if that has files of its own."""
        codec = self.codec_folder or self.folder / "speech_tokenizer"
        return [self.folder, codec] if codec.is_dir() else [self.folder]


def names_of(sources: Iterable[Source]) -> str:
    return ", ".join(source.name for source in sources)


def have_same_codec(one: Source, other: Source) -> bool:
    """Whether both keep their codec in files of its own, and those are equal byte for byte."""
    match one.weight_folders, other.weight_folders:
        case [_, first], [_, second] if one.model_type == other.model_type:
            names = ["config.json", *(path.name for path in weight_files(first))]
            return first == second or filecmp.cmpfiles(first, second, names, False)[0] == names
    return False


def weight_files(folder: Path) -> list[Path]:
    """List the safetensors files that a folder should hold: those in its index, or a single one."""
    index = folder / "model.safetensors.index.json"
    names = read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names))]


def existing(path: Path) -> Path:
    if not path.is_file():
        raise StartupError(f"The checkpoint is incomplete: {path} is missing. Download it again.")
    return path


def read_json(path: Path) -> Any:
    try:
        return json.loads(existing(path).read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Download it again.") from error
