"""Finds stored voices by name. The folder is the only record, and this caches what it has read."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from motet.errors import RequestError
from motet.voices import names
from motet.voices.folder import Stamp, VoiceFolder, file_name
from motet.voices.voice import UnreadableVoice, Voice, pack, unpack

MAX_VOICES = 10_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Cached:
    stamp: Stamp
    voice: Voice | None
    """It is None if the file could not be read. That is tried again, since the cause may pass."""
    with_clip: bool
    """Whether the clip was read too. Only then is `clip_sha256` known to be true."""


class VoiceStore:
    """With no folder, it is empty and read-only. Methods block, and raise `RequestError`.

    A voice that cannot be read is an error, and never the same as a missing one: a missing
    `alloy` means the default voice, who is somebody else.
    """

    def __init__(self, path: Path | None) -> None:
        self._folder = VoiceFolder(path) if path else None
        self._cache: dict[str, _Cached] = {}  # by file name
        self._creating = threading.Lock()
        self._folder_problem: str | None = None

    def is_cached(self, name: str) -> bool:
        """Return whether `find` will need only a few `stat` calls, as this method does."""
        if not (self._folder and names.is_valid(name)):
            return True
        with self._reading_folder():
            key = names.to_key(name)
            file = file_name(key)
            if not (stamp := self._folder.stamp(file)):
                files = self._folder.known_files()
                return files is not None and key not in files
        cached = self._cache.get(file)
        return bool(cached and cached.stamp == stamp and cached.voice and cached.with_clip)

    def find(self, name: str) -> Voice | None:
        file = self._locate(name)
        return self._load(file, with_clip=True) if file else None

    def read(self, name: str) -> tuple[Voice, bytes] | None:
        """Return a voice and its clip, as they were at one moment."""
        file = self._locate(name)
        return self._unpack(file, with_clip=True) if file else None

    def all(self, limit: int | None = None) -> list[Voice]:
        """Return the readable voices among the first `limit`, sorted by key."""
        with self._reading_folder():
            files = list(self._folder.files().values()) if self._folder else []
        for gone in set(self._cache) - set(files):
            self._cache.pop(gone, None)
        voices = []
        for file in files[:limit]:
            try:
                voices.append(self._load(file, with_clip=False))
            except RequestError as error:
                if error.code != "voice_not_found":  # one damaged file must not hide the others
                    raise
        return [voice for voice in voices if voice]

    def write(self, voice: Voice, clip: bytes | None, *, replace: bool = False) -> Voice:
        """Store a voice, and return it. If the very same one is there, return that one."""
        folder, contents = self.writable_folder(), pack(voice, clip)
        file = self._locate(voice.id)
        with _changing_folder():
            if file is None and self._create(folder, names.to_key(voice.id), contents):
                return voice
            if replace:
                folder.write(file or file_name(names.to_key(voice.id)), contents, replace=True)
                return voice
        with contextlib.suppress(RequestError):  # a damaged file may still hold a recording
            if (stored := self.find(voice.id)) and stored.is_same_as(voice):
                return stored
        message = (
            f"Another voice is stored as '{voice.id}'. Choose a different name, "
            "or overwrite it with replace=true (--replace on the command line)."
        )
        raise RequestError("voice_exists", message, "name")

    def delete(self, name: str) -> bool:
        """Delete a voice, and return whether there was one."""
        folder = self.writable_folder()
        if file := self._locate(name):
            with _changing_folder(), contextlib.suppress(FileNotFoundError):
                folder.delete(file)
                self._cache.pop(file, None)
                return True
        return False

    def writable_folder(self) -> VoiceFolder:
        if self._folder is None:
            message = "Voices cannot be stored, since no folder was given with --voices-dir."
            raise RequestError("voices_read_only", message)
        return self._folder

    def _create(self, folder: VoiceFolder, key: str, contents: bytes) -> bool:
        """Add a file, and return False if another writer has taken the name meanwhile."""
        with self._creating:
            if len(folder.files()) < MAX_VOICES:
                try:
                    folder.write(file_name(key), contents, replace=False)
                except FileExistsError:
                    return False
                if len(folder.files()) <= MAX_VOICES:
                    return True
                folder.delete(file_name(key))  # another server took the last place
        message = f"There are already {MAX_VOICES:,} stored voices. Delete one first."
        raise RequestError("too_many_voices", message)

    def _locate(self, name: str) -> str | None:
        if not (self._folder and names.is_valid(name)):
            return None
        with self._reading_folder():
            return self._folder.locate(names.to_key(name))

    def _load(self, file: str, *, with_clip: bool) -> Voice | None:
        """Return the voice in a file, from the cache unless the file has changed."""
        assert self._folder
        with self._reading_folder():
            if not (stamp := self._folder.stamp(file)):
                return None
        cached = self._cache.get(file)
        unchanged = cached is not None and cached.stamp == stamp
        if cached and unchanged and cached.voice and (cached.with_clip or not with_clip):
            return cached.voice
        try:
            found = self._unpack(file, with_clip=with_clip)
        except RequestError as error:
            if not (cached and unchanged and cached.voice is None):
                _log.warning("Skipping %r in the voices folder. %s", file, error.message)
            self._cache[file] = _Cached(stamp, None, with_clip)
            raise
        voice = found[0] if found else None
        self._cache[file] = _Cached(stamp, voice, with_clip)
        return voice

    def _unpack(self, file: str, *, with_clip: bool) -> tuple[Voice, bytes] | None:
        assert self._folder
        path = self._folder.path / file
        try:
            voice, clip = unpack(path, with_clip=with_clip)
        except FileNotFoundError:
            return None
        except UnreadableVoice as error:
            message = f"The stored voice '{names.to_id(path.stem)}' cannot be read: {error}."
            raise RequestError("voice_not_found", message, "voice") from None
        renamed = names.to_key(voice.id) != names.to_key(path.stem)
        id = names.to_id(path.stem if renamed else voice.id)
        return voice.model_copy(update={"id": id}), clip

    @contextlib.contextmanager
    def _reading_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"The voices folder (--voices-dir) cannot be read: {error.strerror}."
            if message != self._folder_problem:
                self._folder_problem = message
                _log.error(message)
            raise RequestError("voices_unreadable", message) from None


@contextlib.contextmanager
def _changing_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"The voices folder (--voices-dir) cannot be written: {error.strerror}."
        raise RequestError("voices_read_only", message) from None
