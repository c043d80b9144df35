"""Turns a record into a row: checks it, names its file, and finds what its audio depends on."""

import functools
import hashlib
import json
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from motet.engine.settings import Settings
from motet.errors import MotetError, invalid
from motet.library.asynchronous import is_clip_path, parse_options
from motet.library.batch.reading import Record, is_field
from motet.speech.request import SpeechRequest
from motet.voices.store import VoiceStore

_LONGEST_ID = 200  # bytes, since most file systems allow 255 in a name
_MOST_IGNORED = 16
_VOICE_FIELDS = frozenset({"voice", "speaker", "ref_audio", "references"})
_DELIVERY_FIELDS = ("stream", "stream_format")
"""A saved HTTP request may have these, which mean nothing for a file."""


@dataclass(frozen=True, slots=True)
class BatchOptions:
    """What all the rows of a batch have in common."""

    defaults: dict[str, Any]
    """Request fields, for the rows that do not give their own."""
    base: Path
    """The folder from which a clip's path is taken."""
    settings: Settings
    voices_dir: Path | None


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    id: str | None
    """This is None if the row's id cannot be used."""
    error: str | None = None
    file: str = ""
    fingerprint: str = ""
    """A digest of all that decides the audio. A file is made again when this changes."""
    characters: int = 0
    clip: str | None = None
    """A digest of the clip that it clones, if the row or the defaults give one."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The row's own request fields, as they were written."""

    @property
    def key(self) -> str | None:
        """Two rows with one key could share a file, since some file systems ignore letter case."""
        name = self.file.rpartition(".")[0] or self.id
        return name and unicodedata.normalize("NFD", name).casefold()


class RowParser:
    """Checks records, and fills in the defaults.

    Default `pronunciations` count only for the fingerprint here. The synthesizer applies them, so
    that their table is built only once.
    """

    def __init__(self, options: BatchOptions) -> None:
        self.ignored: set[str] = set()
        """Some of the names in the rows that are not fields."""
        self._defaults = parse_options(options.defaults).model_dump(exclude_unset=True)
        self._base = options.base
        settings, pronunciations = options.settings, self._defaults.pop("pronunciations", None)
        common = [_identity(settings.model), _identity(settings.codec), pronunciations]
        self._common_digest = _digest(json.dumps(common, sort_keys=True))
        self._voices = VoiceStore(options.voices_dir)
        self._clip_uri = functools.lru_cache(maxsize=64)(_read_clip)

    def parse(self, record: Record, number: int) -> Row:
        """Check a record. `number` counts from 1, and names the file of a row that has no id."""
        fields = {name: value for name, value in record.fields.items() if value is not None}
        id = None
        try:
            id = _checked_id(fields.pop("id", f"{number:06}"))
            if record.problem:
                raise MotetError(record.problem)
            for name in [name for name in fields if not is_field(name)]:
                del fields[name]
                if len(self.ignored) < _MOST_IGNORED:
                    self.ignored.add(name)
            request = self.request(fields)
            extension = f".{request.response_format}"
            file = id if id.lower().endswith(extension) else id + extension
            clip = request.ref_audio and _clip_digest(request.ref_audio)
            fingerprint = self._fingerprint(request, clip)
            return Row(record.line, id, None, file, fingerprint, len(request.text), clip, fields)
        except MotetError as error:
            return Row(record.line, id, record.problem or str(error))

    def request(self, fields: dict[str, Any]) -> SpeechRequest:
        """Return a row's request, with the defaults and the clip filled in."""
        fields = {name: value for name, value in fields.items() if name not in _DELIVERY_FIELDS}
        if fields.get("word_timestamps"):
            fields["stream_format"] = "sse"  # Only such a request may ask for word times.
        defaults = self._defaults
        if _VOICE_FIELDS & fields.keys():  # A default clip would outrank the row's own voice.
            dropped = {*_VOICE_FIELDS, "ref_text"}
            defaults = {name: value for name, value in defaults.items() if name not in dropped}
        clip = fields.get("ref_audio")
        if is_clip_path(clip):
            if not clip.isprintable():
                raise invalid("ref_audio", "it should be a file's path or a data URI")
            fields["ref_audio"] = self._clip_uri(self._base / clip)
        return SpeechRequest.parse(defaults | fields)

    def _fingerprint(self, request: SpeechRequest, clip: str | None) -> str:
        fields = request.model_dump(exclude_unset=True, exclude={"ref_audio"})
        names = [None if clip else request.voice, *(turn.voice for turn in request.turns or ())]
        voices = [
            voice.model_dump(exclude={"created_at"}, exclude_defaults=True)
            for name in names
            if name and (voice := self._voices.find(name))
        ]
        facts = [fields, clip, voices, self._common_digest]
        return _digest(json.dumps(facts, sort_keys=True))


def _checked_id(id: object) -> str:
    if isinstance(id, bool) or not isinstance(id, str | int):
        raise invalid("id", "it should be a string or a whole number")
    name = str(id)
    if not name.isprintable() or not name.strip() or name[0] == "." or {"/", "\\"} & set(name):
        rule = "it cannot be blank, begin with a dot, or have a slash or a control character"
        raise invalid("id", f"{name[:60]!r} names a file in the folder, so {rule}")
    if len(name.encode()) > _LONGEST_ID:
        raise invalid("id", f"it is longer than {_LONGEST_ID} bytes")
    return name


def _read_clip(path: Path) -> str | None:
    return parse_options({"ref_audio": path}).ref_audio


def _identity(checkpoint: str | None) -> str | None:
    """Name a checkpoint so that all the paths to one folder give the same name."""
    is_folder = checkpoint and checkpoint != "demo" and Path(checkpoint).is_dir()
    return str(Path(checkpoint).resolve()) if checkpoint and is_folder else checkpoint


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


_clip_digest = functools.lru_cache(maxsize=64)(_digest)  # Many rows may share one large clip.
