"""Where a checkpoint's files are."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from motet.errors import StartupError


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    """The hub name, or a local folder's last component."""
    model_type: str
    folder: Path
    codec_folder: Path | None = None
    """For a family whose codec is published apart."""


def existing(path: Path) -> Path:
    if not path.is_file():
        raise StartupError(f"The checkpoint is incomplete: {path} is missing. Download it again.")
    return path


def read_json(path: Path) -> Any:
    try:
        return json.loads(existing(path).read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Download it again.") from error
