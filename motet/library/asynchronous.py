"""motet as a library for asyncio programs: a model in, speech out, and no server."""

import asyncio
import base64
import os
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeGuard

from motet.audio.clips import MAX_CLIP_BYTES
from motet.engine.client import Engine
from motet.engine.messages import Ready
from motet.engine.settings import DEFAULT_MODEL, Settings
from motet.errors import MotetError, RequestError, invalid
from motet.library import files
from motet.models import registry
from motet.speech.events import Audio, FinishReason, SegmentEnd, Words, WordTime
from motet.speech.output import Output, Packaging
from motet.speech.preview import Preview, preview
from motet.speech.request import Options
from motet.speech.service import SpeechService
from motet.text.pronunciations import Lexicon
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
    """The options that this model ignored."""
    lost_text: tuple[str, ...]
    """The sentences of which the model left words out. `finish_reason` is then `guard`."""
    words: list[WordTime] | None = field(repr=False)
    """When each word is spoken. It is None unless `word_timestamps=True` was given."""


@dataclass(frozen=True)
class Speech(Report):
    audio: bytes = field(repr=False)
    """The audio in the `response_format` that was asked for. The default is signed 16-bit mono
    PCM."""


class AsyncSynthesizer:
    """One model, loaded by `start` or `async with`. Calls that overlap are batched.

    `settings` are the engine's flags of `motet serve`, and `options` the fields of a request.
    `pronunciations` apply to every call, as a server's do to every request.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        voices_dir: str | os.PathLike[str] | None = None,
        pronunciations: dict[str, str] | None = None,
        **settings: Any,
    ) -> None:
        settings.setdefault("max_queue", None)  # a program's own calls wait, and are never refused
        self._engine = Engine(Settings(model=os.fspath(model), **settings))
        self._process_id = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        entries = Options.parse({"pronunciations": pronunciations}).pronunciations
        store = VoiceStore(Path(voices_dir) if voices_dir else None)
        self._speech = SpeechService(self._engine, store, Lexicon(entries) if entries else None)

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

    @property
    def engine_info(self) -> Ready:
        """The device, the kernels and the memory that the started model has."""
        return self._engine.info

    async def voices(self) -> list[str]:
        return [voice.id for voice in await self._ready().voices.list()]

    async def preview(self, text: str, **options: Any) -> Preview:
        """Return the segments that `say` would speak. This works without `start`."""
        engine = self._engine
        if engine.state != "ready":
            find = partial(
                registry.find_without_weights, engine.settings.model, engine.settings.codec
            )
            await engine.prepare([await asyncio.to_thread(find)])
        resolved = await self._speech.resolve(parse_options(options), for_preview=True)
        return await preview(resolved, text)

    async def say(self, text: str, **options: Any) -> Speech:
        """Return all of the speech at once."""
        return await self.say_parsed(text, parse_options(options))

    async def say_parsed(self, text: str, options: Options) -> Speech:
        """Do as `say` does, for motet's own callers. `options` may be a request with `turns`."""
        with await self._open(text, options, "file", paced=False) as output:
            events = [event async for event in output]
        audio = b"".join(event.data for event in events if isinstance(event, Audio))
        words = [word for event in events if isinstance(event, Words) for word in event.words]
        return Speech(**vars(_report(output, words)), audio=audio)

    async def stream(self, text: str, **options: Any) -> AsyncGenerator[bytes]:
        """Yield the speech as it is made. Closing the generator stops the work."""
        if options.get("word_timestamps"):
            raise invalid("word_timestamps", "`stream` yields only audio, so use `say` or `save`")
        with await self._open(text, parse_options(options), "stream", paced=True) as output:
            async for event in output:
                if isinstance(event, Audio):
                    yield event.data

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
        start = file.tell() if files.can_rewrite(file) else None
        words: list[WordTime] = []
        with await self._open(text, parse_options(options), "stream", paced=False) as output:
            async for event in output:
                if isinstance(event, Audio):
                    file.write(event.data)
                elif isinstance(event, Words):
                    words += event.words
                elif progress and isinstance(event, SegmentEnd):
                    progress(1 - output.utterance.unspoken / output.utterance.characters)
        if start is not None:
            end = file.tell()
            file.seek(start)
            file.write(output.exact_header())
            file.seek(end)
        return _report(output, words)

    def _ready(self) -> SpeechService:
        if self._engine.state != "ready":
            raise MotetError("The synthesizer has not been started, or has stopped.")
        check_same_process(self._process_id)
        if asyncio.get_running_loop() is not self._loop:
            raise MotetError("Use the synthesizer on the event loop that started it.")
        return self._speech

    async def _open(self, text: str, options: Options, packaging: Packaging, paced: bool) -> Output:
        speech = self._ready()
        if not isinstance(text, str) or not text:
            raise invalid("text", "it should be a string that is not empty")
        resolved = await speech.resolve(options)
        at_once = max(1, min(_MOST_AT_ONCE, self._engine.info.max_streams // 2))
        return speech.output(speech.speak(resolved, text, paced=paced, at_once=at_once), packaging)


def _report(output: Output, words: list[WordTime]) -> Report:
    utterance = output.utterance
    return Report(
        output.spec.sample_rate,
        utterance.clock.seconds_sent,
        utterance.seed,
        utterance.finish_reason,
        utterance.resolved.ignored,
        tuple(utterance.lost_text),
        words if utterance.resolved.options.word_timestamps else None,
    )


def check_same_process(process_id: int) -> None:
    """Refuse a call in a forked child, which would wait for ever for the parent's threads."""
    if os.getpid() != process_id:
        raise MotetError(
            "A synthesizer cannot be used after a fork. Make one in each process, "
            "or share one between threads."
        )


def is_clip_path(clip: object) -> TypeGuard[str]:
    """Whether this `ref_audio` is a file's path, and not the audio itself."""
    return isinstance(clip, str) and len(clip) <= _LONGEST_PATH and not clip.startswith("data:")


def parse_options(given: dict[str, Any]) -> Options:
    """Parse a request's options. Here a clip may be bytes or a path, and no name may be unknown."""
    clip = given.get("ref_audio")
    if is_clip_path(clip):
        clip = Path(clip)
    if isinstance(clip, os.PathLike):
        clip = files.read_bytes(Path(clip), MAX_CLIP_BYTES + 1)
    if isinstance(clip, bytes):
        given = given | {"ref_audio": "data:;base64," + base64.b64encode(clip).decode()}
    options = Options.parse(given)
    for name in options.unknown_fields:
        raise RequestError("unsupported_parameter", f"There is no option {name!r}.", name)
    return options
