"""Resolves requests and opens utterances. Every protocol and the library start here."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from motet.audio.formats import AudioSpec
from motet.engine.client import Engine
from motet.errors import FULL, RequestError
from motet.models.prompt import Capabilities
from motet.speech import cast
from motet.speech.admission import EncodingAdmission
from motet.speech.clip_cache import ClipCache
from motet.speech.encode_queue import EncodeQueue
from motet.speech.events import Audio
from motet.speech.memory import AudioMemory
from motet.speech.output import Output, Packaging
from motet.speech.request import Options, SpeechRequest
from motet.speech.resolved import ResolvedRequest
from motet.speech.resolver import Resolver
from motet.speech.routing import Router
from motet.speech.specimen import specimen_request
from motet.speech.utterance import Utterance
from motet.text.pronunciations import Lexicon
from motet.text.splitter import Granularity
from motet.voices.catalog import Voices
from motet.voices.store import VoiceStore

_MOST_SEGMENTS_AT_ONCE = 16
_SMALL_LEXICON = 100  # entries; a larger one is built in a thread


class SpeechService:
    """A request takes three calls: `resolve`, then `speak` or `open`, and then `output`."""

    def __init__(self, engine: Engine, store: VoiceStore, lexicon: Lexicon | None = None) -> None:
        """`lexicon` holds the pronunciations for every request."""
        self.engine = engine
        self.clips = ClipCache(engine)
        self._admission = EncodingAdmission(engine.settings.max_queue)
        self._encode_queue = EncodeQueue()
        # The library sets no limit on the queue by default, and its calls are never refused.
        self._memory = None if engine.settings.max_queue is None else AudioMemory()
        self._store = store
        self._lexicons = (lexicon,) if lexicon else ()

    @cached_property
    def router(self) -> Router:
        return Router(self.engine.checkpoints, self._store)

    @cached_property
    def voices(self) -> Voices:
        """These are the voices of all checkpoints together."""
        loaded = [checkpoint.capabilities for checkpoint in self.engine.checkpoints]
        clones = any("ref_audio" in each.supports for each in loaded)
        return Voices(self._store, *loaded, speak_once=self.speak_description if clones else None)

    def check_room(self) -> None:
        """Raise `overloaded` if the engine would refuse a new request now."""
        if self.engine.full:
            raise RequestError("overloaded", FULL)

    async def resolve(self, options: Options, *, for_preview: bool = False) -> ResolvedRequest:
        """Find the checkpoint and the voice of a request, or raise `RequestError`.

        It waits for nothing, unless a clip or a voice's file is new. A request that is resolved
        `for_preview` never reaches the engine, and cannot be spoken.
        """
        lexicons: tuple[Lexicon, ...] = ()
        if entries := options.pronunciations:
            is_small = len(entries) <= _SMALL_LEXICON
            own = Lexicon(entries) if is_small else await asyncio.to_thread(Lexicon, entries)
            lexicons = (own,)
        resolver = self._resolver(lexicons, for_preview)
        if isinstance(options, SpeechRequest) and options.turns:
            return await cast.resolve_turns(resolver, options, options.turns)
        if options.references:
            return await cast.resolve_references(resolver, options, options.references)
        return await resolver.resolve(options)

    def speak(
        self,
        resolved: ResolvedRequest,
        text: str,
        *,
        paced: bool = True,
        at_once: int | None = None,
    ) -> Utterance:
        """Speak a whole text. Unless it is `paced` for a listener, `at_once` segments overlap."""
        if at_once is None:
            at_once = max(1, min(_MOST_SEGMENTS_AT_ONCE, self.engine.info.max_streams // 4))
        return Utterance(
            self.engine, resolved, "none", whole=text, at_once=None if paced else at_once
        )

    def open(self, resolved: ResolvedRequest, granularity: Granularity) -> Utterance:
        """Start an utterance whose text will arrive piece by piece."""
        return Utterance(self.engine, resolved, granularity)

    def output(
        self, utterance: Utterance, packaging: Packaging = "stream", spec: AudioSpec | None = None
    ) -> Output:
        """Encode an utterance as its request asks, or as `spec` does."""
        spec = spec or utterance.resolved.options.audio_spec
        return Output(utterance, spec, packaging, self._encode_queue, self._admission, self._memory)

    async def capabilities_for(self, fields: Mapping[str, Any]) -> Capabilities:
        """Say what the checkpoint for a request can do. A wrong request fails only in `resolve`."""
        if len(self.engine.checkpoints) > 1:
            with contextlib.suppress(RequestError):
                return (await self.router.choose(Options.parse(fields)))[0].capabilities
        return self.engine.checkpoints[0].capabilities

    async def speak_description(
        self, description: str, text: str | None, language: str | None
    ) -> tuple[bytes, str]:
        """Let a newly designed speaker say a text. Return the WAV file and its transcript."""
        self.check_room()
        checkpoint = self.router.designer()
        asked = specimen_request(description, text, language, checkpoint.capabilities)
        resolved = await self._resolver((), for_preview=False).resolve_on(checkpoint, None, asked)
        with self.output(self.speak(resolved, asked.input, paced=False), "file") as output:
            pieces = [event.data async for event in output if isinstance(event, Audio)]
        if output.utterance.finish_reason != "stop":
            message = "The model did not speak the whole sample of the voice. Try again."
            raise RequestError("generation_failed", message)
        return b"".join(pieces), asked.input

    def _resolver(self, lexicons: tuple[Lexicon, ...], for_preview: bool) -> Resolver:
        return Resolver(
            self.engine, self.router, self.voices, self.clips, lexicons, self._lexicons, for_preview
        )
