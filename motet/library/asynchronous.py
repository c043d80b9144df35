"""motet as a library for asyncio programs: a model in, speech out, and no server."""

import asyncio
import base64
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

from motet.audio.clips import MAX_CLIP_BYTES
from motet.audio.encoder import Encoder
from motet.engine.client import Engine
from motet.engine.settings import DEFAULT_MODEL, Settings
from motet.errors import MotetError, RequestError, invalid
from motet.library import files
from motet.speech.events import FinishReason, SegmentEnd
from motet.speech.request import Options
from motet.speech.service import SpeechService
from motet.speech.utterance import Utterance
from motet.voices.store import VoiceStore

_MOST_AT_ONCE = 64
_LONGEST_PATH = 4096  # a longer `ref_audio` is base64


@dataclass(frozen=True)
class Report:
    """How a text was spoken."""

    sample_rate: int
    seconds: float
    seed: int
    finish_reason: FinishReason
    ignored: tuple[str, ...]
    """Options that this model had no use for."""


@dataclass(frozen=True)
class Speech(Report):
    audio: bytes = field(repr=False)
    """In the `response_format` that was asked for: signed 16-bit mono PCM by default."""


@dataclass(frozen=True)
class _Work:
    utterance: Utterance
    encoder: Encoder
    ignored: tuple[str, ...]

    async def chunks(self, progress: Callable[[float], None] | None) -> AsyncGenerator[bytes]:
        with self.utterance as utterance:
            async for event in utterance:
                if isinstance(event, bytes):
                    if data := await self.encoder.encode(event):
                        yield data
                elif progress and isinstance(event, SegmentEnd):
                    progress(1 - utterance.unspoken / utterance.characters)
        if data := await self.encoder.finish():
            yield data

    def report(self) -> Report:
        encoder, utterance = self.encoder, self.utterance
        seed, reason = utterance.seed, utterance.finish_reason
        return Report(encoder.sample_rate, encoder.seconds, seed, reason, self.ignored)


class AsyncSynthesizer:
    """One model, loaded by `start` or `async with`. Calls that overlap are batched.

    `settings` are the engine's flags of `motet serve`, and `options` the fields of a request.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        voices_dir: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._engine = Engine(Settings(model=os.fspath(model), **settings))
        self._process_id = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._speech = SpeechService(
            self._engine, VoiceStore(Path(voices_dir) if voices_dir else None)
        )

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load the model."""
        self._process_id, self._loop = os.getpid(), asyncio.get_running_loop()
        await self._engine.start()

    async def close(self) -> None:
        """Unload the model. In a forked child it does nothing, since the parent owns it."""
        if os.getpid() == self._process_id:
            await self._engine.close()

    async def voices(self) -> list[str]:
        return [voice.id for voice in await self._ready().voices.list()]

    async def say(self, text: str, **options: Any) -> Speech:
        """Return all of the speech at once."""
        work = await self._work(text, parse_options(options), paced=False)
        audio = b"".join([chunk async for chunk in work.chunks(None)])
        header = work.encoder.exact_header()
        return Speech(**vars(work.report()), audio=header + audio[len(header) :])

    async def stream(self, text: str, **options: Any) -> AsyncGenerator[bytes]:
        """Yield the speech as it is made. Closing the generator stops the work."""
        work = await self._work(text, parse_options(options), paced=True)
        async with aclosing(work.chunks(None)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def save(
        self,
        text: str,
        file: str | os.PathLike[str] | BinaryIO,
        *,
        progress: Callable[[float], None] | None = None,
        **options: Any,
    ) -> Report:
        """Write a text of any length, in bounded memory. `progress` is told the fraction done.

        The file's extension gives the format. A path's file appears only once it is complete.
        """
        if isinstance(file, str | os.PathLike):
            options["response_format"] = options.get("response_format") or files.format_of(file)
            files.check_not_input(Path(file), options.get("ref_audio"))
            with files.replacing(Path(file)) as opened:
                return await self.save(text, opened, progress=progress, **options)
        options["response_format"] = options.get("response_format") or files.format_of_file(file)
        work = await self._work(text, parse_options(options), paced=False)
        start = file.tell() if files.can_rewrite(file) else None
        async with aclosing(work.chunks(progress)) as chunks:
            async for chunk in chunks:
                file.write(chunk)
        if start is not None:
            end = file.tell()
            file.seek(start)
            file.write(work.encoder.exact_header())
            file.seek(end)
        return work.report()

    def _ready(self) -> SpeechService:
        if self._engine.state != "ready":
            raise MotetError("The synthesizer has not been started, or has stopped.")
        check_same_process(self._process_id)
        if asyncio.get_running_loop() is not self._loop:
            raise MotetError("Use the synthesizer on the event loop that started it.")
        return self._speech

    async def _work(self, text: str, options: Options, paced: bool) -> _Work:
        speech = self._ready()
        if not isinstance(text, str) or not text or text.isspace():
            raise invalid("text", "it should be a string that is not blank")
        resolved = await speech.resolve(options)
        at_once = max(1, min(_MOST_AT_ONCE, self._engine.info.max_streams // 2))
        encoder = Encoder(
            options.response_format, resolved.capabilities.sample_rate, options.rate, options.speed
        )
        return _Work(
            speech.speak(resolved, text, paced=paced, at_once=at_once), encoder, resolved.ignored
        )


def check_same_process(process_id: int) -> None:
    """Refuse a call in a forked child, which would wait for ever for the parent's threads."""
    if os.getpid() != process_id:
        raise MotetError(
            "A synthesizer cannot be used after a fork. Make one in each process, "
            "or share one between threads."
        )


def parse_options(given: dict[str, Any]) -> Options:
    """Parse a request's options. Here a clip may be bytes or a path, and no name may be unknown."""
    clip = given.get("ref_audio")
    if isinstance(clip, str) and len(clip) <= _LONGEST_PATH and not clip.startswith("data:"):
        clip = Path(clip)
    if isinstance(clip, os.PathLike):
        clip = files.read_bytes(Path(clip), MAX_CLIP_BYTES + 1)
    if isinstance(clip, bytes):
        given = given | {"ref_audio": "data:;base64," + base64.b64encode(clip).decode()}
    options = Options.parse(given)
    for name in options.unknown_fields:
        raise RequestError("unsupported_parameter", f"There is no option {name!r}.", name)
    return options
