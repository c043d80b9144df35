"""A worker's process: a whole front end, which speaks the rows that it is sent into files."""

import asyncio
import gc
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import uvloop

from motet.engine.endpoint import Endpoint
from motet.engine.messages import Ready
from motet.errors import MotetError, RequestError
from motet.library.asynchronous import AsyncSynthesizer, Speech
from motet.library.batch.rows import BatchOptions, RowParser
from motet.models.source import Source

Take: TypeAlias = dict[str, Any]
"""What the manifest says of a row's audio."""


@dataclass(frozen=True, slots=True)
class Prepare:
    """The first message. The worker reads its tokenizer while the engine loads the weights."""

    id: int
    options: BatchOptions
    sources: Sequence[Source]


@dataclass(frozen=True, slots=True)
class EngineLoaded:
    """It brings the worker's own socket to the engine."""

    info: Ready


@dataclass(frozen=True, slots=True)
class Save:
    id: int
    fields: dict[str, Any]
    """The row as it was written. The defaults may hold a large clip, so they are sent only once."""
    path: Path


@dataclass(frozen=True, slots=True)
class Reply:
    """Answers the `Prepare` or the `Save` that has this id."""

    id: int
    outcome: Take | MotetError | OSError


def main(parent: socket.socket, _: None) -> None:
    """Work until the parent ends this process. `motet.engine.child` calls this."""
    uvloop.run(_Worker().run(parent))


class _Worker:
    async def run(self, parent: socket.socket) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._parent = Endpoint(parent, self._receive)
            await asyncio.Event().wait()

    def _receive(self, message: Prepare | EngineLoaded | Save) -> None:
        if isinstance(message, EngineLoaded):
            self._synthesizer.attach(message.info, self._parent.take_socket())
        else:
            self._tasks.create_task(self._answer(message))

    async def _answer(self, message: Prepare | Save) -> None:
        work = self._prepare(message) if isinstance(message, Prepare) else self._save(message)
        try:
            self._parent.send(Reply(message.id, await work))
        except (MotetError, OSError) as error:
            self._parent.send(Reply(message.id, error))

    async def _prepare(self, message: Prepare) -> Take:
        options = message.options
        self._parser = RowParser(options)
        self._synthesizer = _SharingSynthesizer(
            voices_dir=options.voices_dir,
            pronunciations=options.defaults.get("pronunciations"),
            **asdict(options.settings),
        )
        await self._synthesizer.prepare(message.sources)
        gc.freeze()  # Each full collection would otherwise walk through all that was imported.
        return {}

    async def _save(self, message: Save) -> Take:
        try:
            request = self._parser.request(message.fields)
        except MotetError as error:  # Its clip has gone since the rows were checked.
            raise RequestError("invalid_value", str(error), "ref_audio") from None
        speech = await self._synthesizer.say_parsed(request.text, request)
        message.path.write_bytes(speech.audio)  # Nobody listens, so a slow disk causes no gap.
        return _describe(speech)


class _SharingSynthesizer(AsyncSynthesizer):
    """Speaks with another process's engine. `prepare` and `attach` take the place of `start`."""

    async def prepare(self, sources: Sequence[Source]) -> None:
        self._loop = asyncio.get_running_loop()
        await self._engine.prepare(sources)

    def attach(self, info: Ready, connection: socket.socket | None) -> None:
        self._engine.attach(info, connection)


def _describe(speech: Speech) -> Take:
    take: Take = {
        "seconds": round(speech.seconds, 3),
        "seed": speech.seed,
        "finish_reason": speech.finish_reason,
    }
    if speech.lost_text:
        take["lost_text"] = speech.lost_text
    if speech.words is not None:
        take["words"] = [
            {"word": each.word, "start": round(each.start, 3), "end": round(each.end, 3)}
            for each in speech.words
        ]
    return take
