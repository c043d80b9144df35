"""A user's own files: texts to read aloud, and audio to write."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import regex

from motet.audio.formats import FORMATS
from motet.errors import MotetError

_EXTENSIONS: dict[str, str] = {name: name for name in FORMATS} | {"ogg": "opus", "ulaw": "mulaw"}

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uff65ー]"
_JOINS = regex.compile(
    rf"(?<={_UNSPACED})\n+(?={_UNSPACED})|(?<=\w-)\n(?=\w)"  # a wrap that stands for no space
)
_ENDED = regex.compile(r"(?r)[\p{Sentence_Terminal}…][\p{Pe}\p{Quotation_Mark}]*")
_LONGEST_HEADING = 60


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise MotetError(f"Cannot read {path}: {error.strerror}.") from None


def decode_text(data: bytes, encoding: str, name: str) -> str:
    hint = "Name its encoding with --encoding, such as cp1252, utf-16, shift_jis or gb18030."
    try:
        text = data.decode(encoding)
    except LookupError:
        raise MotetError(f"There is no text encoding {encoding!r}.") from None
    except UnicodeError as error:
        at = f" at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
        raise MotetError(f"{name} is not valid {encoding.upper()}{at}. {hint}") from None
    if "\0" in text:
        raise MotetError(f"{name} holds NUL bytes, so it is not {encoding.upper()} text. {hint}")
    return text.replace("\ufeff", "")


def unwrap(text: str) -> str:
    """Prose without its layout, so that it is spoken alike however it was saved.

    Only a heading keeps the blank line after it: it has no full stop to tell it from what follows.
    """
    blocks = [block for block in regex.split(r"\n{2,}", _tidy(text)) if block]
    parts, fresh = [], True
    for block, following in zip(blocks, [*blocks[1:], ""], strict=False):
        ended = bool(_ENDED.match(block))
        alone = fresh and "\n" not in block and len(block) <= _LONGEST_HEADING
        heading = alone and not ended and block[-1] not in ",，、" and not following[:1].islower()
        parts += [block, "\0" if heading else "\n"]
        fresh = heading or ended
    joined = _JOINS.sub("", "".join(parts[:-1]))
    return joined.replace("\n", " ").replace("\0", "\n\n")


def format_of(path: str | os.PathLike[str]) -> str:
    extension = Path(path).suffix[1:].lower()
    if extension not in _EXTENSIONS:
        known = ", ".join(f".{name}" for name in _EXTENSIONS)
        raise MotetError(f"The name {os.fspath(path)} tells no audio format. End it in {known}.")
    return _EXTENSIONS[extension]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only on success."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        unfinished = target.with_name(f".motet-{uuid.uuid4().hex[:8]}.unfinished")
        with unfinished.open("xb") as file:
            try:
                yield file
                file.flush()
                unfinished.replace(target)
            finally:
                unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise MotetError(f"Cannot write {path}: {error.strerror}.") from None


def _tidy(text: str) -> str:
    return "\n".join(" ".join(line.split()) for line in text.splitlines()).strip()
