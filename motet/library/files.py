"""A user's own files: texts to read aloud, and audio to write."""

import fcntl
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from motet.audio.formats import FORMATS
from motet.errors import MotetError

_EXTENSIONS: dict[str, str] = {name: name for name in FORMATS} | {"ogg": "opus", "ulaw": "mulaw"}
# How documents begin: ZIP (EPUB, DOCX, ODT), PDF, old Office files, RTF, and gzip.
_DOCUMENTS = (b"PK\x03\x04", b"%PDF-", b"\xd0\xcf\x11\xe0", b"{\\rtf", b"\x1f\x8b")


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise MotetError(f"Cannot read {path}: {error.strerror}.") from None


def decode_text(data: bytes, encoding: str, name: str) -> str:
    if data.startswith(_DOCUMENTS):
        raise MotetError(f"{name} is not plain text. Only text files are read: convert it first.")
    hint = "If it is a text file, name its --encoding: cp1252, utf-16, shift_jis or another."
    try:
        text = data.decode(encoding)
    except LookupError:
        raise unknown_encoding(encoding) from None
    except UnicodeError as error:
        at = f" at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
        raise MotetError(f"{name} is not valid {encoding.upper()}{at}. {hint}") from None
    if "\0" in text:
        raise MotetError(f"{name} holds NUL bytes, so it is not {encoding.upper()} text. {hint}")
    return text.replace("\ufeff", "")


def unknown_encoding(name: str) -> MotetError:
    return MotetError(f"There is no text encoding {name!r}. Use one such as utf-8 or cp1252.")


def format_of(path: str | os.PathLike[str]) -> str:
    """Return the audio format that a path's extension stands for."""
    if format := _EXTENSIONS.get(Path(path).suffix[1:].lower()):
        return format
    known = ", ".join(f".{name}" for name in _EXTENSIONS)
    problem = f"Cannot tell the audio format from {os.fspath(path)!r}."
    raise MotetError(f"{problem} Name the format, or use one of {known}.")


def format_of_file(file: BinaryIO) -> str | None:
    """Return the audio format that an open file's name stands for, if it has such a name."""
    name = getattr(file, "name", None)
    if not isinstance(name, str | os.PathLike):
        return None
    return _EXTENSIONS.get(Path(name).suffix[1:].lower())


def can_rewrite(file: BinaryIO) -> bool:
    """Whether a header can be corrected later. In append mode, every write goes to the end."""
    with suppress(AttributeError, OSError):  # a file in memory has no descriptor
        if fcntl.fcntl(file.fileno(), fcntl.F_GETFL) & os.O_APPEND:
            return False
    return file.seekable()


def check_not_input(output: Path, *inputs: object) -> None:
    """Refuse to write over a file that is being read, under whatever name."""
    for path in inputs:
        with suppress(OSError, ValueError):  # an input that is not a file cannot be overwritten
            if isinstance(path, str | os.PathLike) and output.is_file() and output.samefile(path):
                raise MotetError(f"{output} is also an input. Choose another output file.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block succeeds.

    Until then the file has no name, so a process that is killed leaves nothing behind.
    """
    with _writing(path):
        is_stream = path.exists() and not path.is_file()  # a pipe or a device is not replaced
        if is_stream:
            raw = _NamedInErrors(path, "wb", path)
        else:
            target = Path(os.path.realpath(path))
            if target.exists() and not _is_writable(target):
                raise MotetError(f"Cannot write {path}: it is read-only. Choose another file.")
            with tempfile.TemporaryFile(dir=target.parent) as anonymous:
                raw = _NamedInErrors(os.dup(anonymous.fileno()), "r+b", path)
    with io.BufferedWriter(raw) as file:
        yield file
        file.flush()
        if not is_stream:
            raw.seek(0)
            with _writing(path):
                _publish(raw, target)


class _NamedInErrors(io.FileIO):
    """A file whose failed writes name the user's path. The caller's own errors stay as they are."""

    def __init__(self, file: Path | int, mode: str, shown: Path) -> None:
        super().__init__(file, mode)
        self._shown = shown

    def write(self, data: Any, /) -> int:
        with _writing(self._shown):
            return super().write(data)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MotetError(f"Cannot write {path}: {error.strerror}.") from None


def _is_writable(path: Path) -> bool:
    """Look at the mode too, so that a read-only file is safe even from root."""
    return os.access(path, os.W_OK) and bool(path.stat().st_mode & 0o222)


def _publish(contents: io.FileIO, target: Path) -> None:
    """Put `contents` at `target` in one step, with the mode of the file that was there."""
    unfinished = target.with_name(f".motet-{uuid.uuid4().hex[:8]}.unfinished")
    try:
        with unfinished.open("xb") as file:
            with suppress(OSError):  # there is no old file, or the filesystem has no modes
                shutil.copymode(target, unfinished)
            shutil.copyfileobj(contents, file)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
