"""Defines a voice and its file, which is a ZIP archive of `voice.json` and the original `clip`."""

import io
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from motet.audio import clips
from motet.text.pronunciations import Lexicon
from motet.voices.settings import VoiceSettings

_DAMAGE = (EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


class UnreadableVoice(Exception):
    """A voice's file exists, but cannot be used. The message says why."""


class Voice(VoiceSettings):
    """The contents of `voice.json`. Readers of format 1 ignore keys that they do not know."""

    format: Literal[1] = 1
    id: str
    type: Literal["audio_sample", "prompt", "alias", "preset"]
    created_at: int = 0
    clip_sha256: str | None = None
    duration: float | None = None
    ref_text: str | None = None
    prompt: str | None = None
    designed_from: str | None = None
    """If a model made the clip, this is the description of its speaker."""
    preset: str | None = None
    speaker_description: str | None = None
    consent: str | None = None
    display_name: str | None = None
    """This is set if the voice was stored through an API whose names are not ids."""

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        sources = {"audio_sample": self.clip_sha256, "prompt": self.prompt}
        if not sources.get(self.type, self.preset):
            raise ValueError(f"a voice of type {self.type} lacks its source")
        return self

    @cached_property
    def lexicon(self) -> Lexicon:
        """The voice's pronunciations, which are indexed once for all its requests."""
        return Lexicon(self.pronunciations or {})

    def describe(self) -> dict[str, object]:
        """Return the API's voice object."""
        shown = {"type", "created_at", "duration", "ref_text", "speaker_description"}
        head = {"id": self.id, "object": "audio.voice", "name": self.display_name or self.id}
        return head | self.model_dump(include=shown) | self.given_settings()

    def mentions(self, text: str) -> bool:
        """Return whether the id, the name or the description contains `text`, in any case."""
        labels = (self.id, self.display_name, self.speaker_description)
        return any(text.casefold() in label.casefold() for label in labels if label)

    def is_same_as(self, other: "Voice") -> bool:
        """Return whether both were made from the same source and notes, at whatever time."""
        incidental = {"id", "created_at", "duration"}
        return self.model_dump(exclude=incidental) == other.model_dump(exclude=incidental)

    def instruct(self, style: str | None) -> str | None:
        """Return the model's instructions: the speaker's description, followed by the style."""
        if not (self.prompt and style):
            return self.prompt or style
        description = self.prompt.rstrip()
        return f"{description}{'.' if description[-1:].isalnum() else ''} {style}"


def pack(voice: Voice, clip: bytes | None) -> bytes:
    """Return the contents of a voice's file."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("voice.json", voice.model_dump_json(indent=2))
        if clip is not None:
            archive.writestr("clip", clip)
    return file.getvalue()


def unpack(path: Path, *, with_clip: bool) -> tuple[Voice, bytes]:
    """Read a voice's file. Raises `FileNotFoundError` or `UnreadableVoice`.

    With the clip, `clip_sha256` is the digest of what was read, whatever the file claims. Encoded
    clips are cached by digest, so a false one would give this clip to another voice.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            voice = Voice.model_validate_json(_read_member(archive, "voice.json"))
            if not (with_clip and voice.clip_sha256):
                return voice, b""
            clip = _read_member(archive, "clip")
    except FileNotFoundError:
        raise
    except OSError as error:
        raise UnreadableVoice(error.strerror or "its file is damaged") from None
    except _DAMAGE:
        raise UnreadableVoice("its file is damaged, or is not of format 1") from None
    return voice.model_copy(update={"clip_sha256": clips.digest(clip)}), clip


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(clips.MAX_CLIP_BYTES + 1)  # a small archive can unpack to any size
