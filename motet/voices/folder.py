"""Reads and writes the files in a folder of voices, which several servers may share.

Each change is one link, rename or unlink, so a reader sees the old file or the new one, and no
server needs a lock. Methods raise `OSError`, and block unless they say otherwise.
"""

import contextlib
import errno
import logging
import os
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from motet.voices import names

DEFAULT_PATH = Path.home() / ".local/share/motet/voices"
"""It holds recordings, and is kept private. Any other folder has the mode that its owner gave."""

_SUFFIX, _UNFINISHED = ".voice", ".unfinished"
_ABANDONED_SECONDS = 3600
_CLOCK_STEP_SECONDS = 2.0  # the coarsest file times
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)

_log = logging.getLogger(__name__)

Stamp: TypeAlias = tuple[int, int, int]
"""The inode, change time in nanoseconds, and size. It changes whenever a file does."""


@dataclass(frozen=True, slots=True)
class _Listing:
    files: Mapping[str, str]
    stamp: Stamp | None
    """The folder's stamp, or None if another change could have left it the same."""


class VoiceFolder:
    """A voice's file is `KEY.voice`, or that name in any other case or Unicode form."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._listing = _Listing({}, None)
        self._reported: set[str] = set()
        self._private = path == DEFAULT_PATH and not os.path.islink(path)  # noqa: PTH114
        if self._private:
            with contextlib.suppress(OSError):  # it may not exist yet
                path.chmod(path.stat().st_mode & 0o700)

    def stamp(self, file: str = "") -> Stamp | None:
        """Return the stamp of a file or of the folder, or None if it does not exist."""
        try:
            status = os.stat(f"{self.path}/{file}")  # noqa: PTH116 (a Path costs more)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def known_files(self) -> Mapping[str, str] | None:
        """Return what `files` would, if that takes only one `stat`, and otherwise None."""
        listing, stamp = self._listing, self.stamp()
        if stamp is None:
            return {}
        return listing.files if stamp == listing.stamp else None

    def files(self) -> Mapping[str, str]:
        """Map each voice's key to its file's name, in the order of the keys."""
        if (files := self.known_files()) is not None:
            return files
        stamp = self.stamp()
        settled = stamp and time.time() - stamp[1] / 1e9 > _CLOCK_STEP_SECONDS
        self._listing = listing = _Listing(self._list(), stamp if settled else None)
        return listing.files

    def locate(self, key: str) -> str | None:
        """Return the name of a voice's file, if it has one."""
        return file_name(key) if self.stamp(file_name(key)) else self.files().get(key)

    def write(self, file: str, contents: bytes, *, replace: bool) -> None:
        """Write a whole file. Raises `FileExistsError` if it exists, unless `replace` is true."""
        self.path.mkdir(0o700 if self._private else 0o777, parents=True, exist_ok=True)
        target, unfinished = self.path / file, self.path / f".{uuid.uuid4().hex}{_UNFINISHED}"
        # It is open to nobody who is shut out of the folder, or out of the file that it replaces.
        mode = 0o666 & self.path.stat().st_mode
        with contextlib.suppress(FileNotFoundError):
            mode &= target.stat().st_mode | 0o600
        try:
            with open(unfinished, "xb", opener=lambda p, flags: os.open(p, flags, mode)) as opened:
                opened.write(contents)
                opened.flush()
                os.fsync(opened.fileno())
            if replace:
                unfinished.replace(target)
            else:
                _move_unless_taken(unfinished, target)
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink()
        self._settle()

    def delete(self, file: str) -> None:
        (self.path / file).unlink()
        self._settle()

    def _list(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for file in sorted(os.listdir(self.path)):  # noqa: PTH208 (a Path costs more)
            stem, suffix = file[: -len(_SUFFIX)], file[-len(_SUFFIX) :]
            if suffix.lower() != _SUFFIX or file.startswith("."):
                continue
            key = names.to_key(stem)
            if key not in self._listing.files and not names.is_valid(stem):
                self._report(file, f"that is not a voice's name: {names.RULE}")
            elif (first := files.setdefault(key, file)) != file:
                files[key], unused = (file, first) if file == file_name(key) else (first, file)
                self._report(unused, f"{files[key]!r} is the same name")
        return dict(sorted(files.items()))

    def _report(self, file: str, why: str) -> None:
        if file not in self._reported:
            self._reported.add(file)
            _log.warning("Skipping %r in the voices folder, because %s.", file, why)

    def _settle(self) -> None:
        """Make a change outlast a power cut, and clear away what killed writers have left."""
        with contextlib.suppress(OSError):  # the change stands; not every filesystem can do these
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            for path in self.path.glob(f".*{_UNFINISHED}"):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def file_name(key: str) -> str:
    """Return the name that a new voice's file gets."""
    return key + _SUFFIX


def _move_unless_taken(source: Path, target: Path) -> None:
    """Give a file its name, so that exactly one of several servers that want the name gets it."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        target.touch(exist_ok=False)  # on FAT and some network shares, claim the name first
        source.replace(target)
