"""The folder of stored voices. It is the only record, and several servers may share it.

A voice is one file, `NAME.voice`: a ZIP archive of `voice.json` and the original `clip`. One file
can be replaced by one rename, so a reader sees the old voice or the new, and nobody needs a lock.
"""

import contextlib
import logging
import os
import re
import time
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, model_validator

from motet.errors import RequestError

MAX_NOTE = 2_000
"""Characters in instructions, a transcript or a description."""
MAX_VOICES = 10_000
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

_SUFFIX, _UNFINISHED = ".voice", ".unfinished"
_ABANDONED_SECONDS = 3600
_UNREADABLE = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)

_log = logging.getLogger(__name__)

_Stamp: TypeAlias = tuple[int, int, int]


class Voice(BaseModel):
    """A voice, and the contents of `voice.json`."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    id: str
    type: Literal["audio_sample", "prompt", "alias", "preset"]
    created_at: int = 0
    clip_sha256: str | None = None
    duration: float | None = None
    ref_text: str | None = None
    prompt: str | None = None
    preset: str | None = None
    speaker_description: str | None = None
    consent: str | None = None

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        if not {"audio_sample": self.clip_sha256, "prompt": self.prompt}.get(
            self.type, self.preset
        ):
            raise ValueError(f"a voice of type {self.type} lacks its source")
        return self

    def describe(self) -> dict[str, object]:
        """The API's voice object."""
        shown = {"type", "created_at", "duration", "ref_text", "speaker_description"}
        head = {"id": self.id, "object": "audio.voice", "name": self.id}
        return head | self.model_dump(include=shown)


class VoiceStore:
    """Names are valid and in lower case. With no folder, it is empty and read-only."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._prefix = f"{folder}{os.sep}"
        self._seen: dict[str, tuple[_Stamp, Voice | None]] = {}

    def is_current(self, name: str) -> bool:
        """Whether `find` will answer without reading a file. It costs one `stat`."""
        stamp = self._stamp(name)
        seen_stamp, voice = self._seen.get(name, (None, None))
        return stamp is None or (stamp == seen_stamp and voice is not None)

    def find(self, name: str) -> Voice | None:
        stamp = self._stamp(name)
        if stamp is None:
            self._seen.pop(name, None)
            return None
        seen_stamp, voice = self._seen.get(name, (None, None))
        if stamp != seen_stamp or voice is None:  # a failure to read it may have been a passing one
            found = self.read(name, with_clip=False)
            voice = found[0] if found else None
            self._seen[name] = stamp, voice
            if voice is None and stamp != seen_stamp:
                _log.warning("Skipping %s%s: not a readable voice of format 1.", name, _SUFFIX)
        return voice

    def read(self, name: str, with_clip: bool = True) -> tuple[Voice, bytes] | None:
        """A voice and its clip, as they were at one moment. A damaged file counts as none."""
        try:
            with zipfile.ZipFile(self._path(name)) as archive:
                voice = Voice.model_validate_json(archive.read("voice.json"))
                clip = archive.read("clip") if with_clip and voice.clip_sha256 else b""
        except _UNREADABLE:
            return None
        return voice.model_copy(update={"id": name}), clip

    def all(self) -> list[Voice]:
        names = self._names()
        for gone in set(self._seen) - names:
            self._seen.pop(gone, None)
        return [voice for name in sorted(names) if (voice := self.find(name))]

    def write(self, voice: Voice, clip: bytes | None) -> None:
        folder = self.writable_folder()
        names = self._names()
        if voice.id not in names and len(names) >= MAX_VOICES:
            message = f"There are already {MAX_VOICES:,} stored voices. Delete one first."
            raise RequestError("too_many_voices", message)
        unfinished = folder / f".{uuid.uuid4().hex}{_UNFINISHED}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with unfinished.open("xb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr("voice.json", voice.model_dump_json(indent=2))
                    if clip is not None:
                        archive.writestr("clip", clip)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._path(voice.id))
        except OSError as error:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            raise _unwritable(error) from None
        _settle(folder)

    def delete(self, name: str) -> bool:
        """Whether there was such a voice."""
        folder = self.writable_folder()
        try:
            self._path(name).unlink()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise _unwritable(error) from None
        self._seen.pop(name, None)
        _settle(folder)
        return True

    def writable_folder(self) -> Path:
        if self.folder is None:
            message = "Voices cannot be stored, since no folder was given with --voices-dir."
            raise RequestError("voices_read_only", message)
        return self.folder

    def _path(self, name: str) -> Path:
        return Path(self._prefix + name + _SUFFIX)

    def _stamp(self, name: str) -> _Stamp | None:
        if self.folder is None:
            return None
        try:
            status = os.stat(self._prefix + name + _SUFFIX)  # noqa: PTH116 (a Path costs more)
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _names(self) -> set[str]:
        stems = (path.stem for path in self.folder.glob(f"*{_SUFFIX}")) if self.folder else ()
        return {stem for stem in stems if NAME.fullmatch(stem) and stem == stem.lower()}


def _settle(folder: Path) -> None:
    """Make a change outlast a power cut, and clear away what killed writers have left."""
    with contextlib.suppress(OSError):  # the change stands; not every filesystem can do these
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        for path in folder.glob(f".*{_UNFINISHED}"):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _unwritable(error: OSError) -> RequestError:
    message = f"The folder given with --voices-dir cannot be written: {error.strerror}."
    return RequestError("voices_read_only", message)
