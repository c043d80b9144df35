"""Does the work that only a worker's first request would do, before any client waits for it.

That work takes about 10 ms, as long as a whole first audio, and each worker has a first request.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace

from motet.audio.encoder import Encoder
from motet.audio.formats import FORMATS, AudioSpec, default_rate
from motet.errors import RequestError
from motet.server.access import Access
from motet.server.metrics import Metrics
from motet.server.openai import speech
from motet.speech.preview import preview
from motet.speech.request import SpeechRequest
from motet.speech.service import SpeechService

_TEXT = "Hello there. Your table is ready."


async def warm_routes(
    serve: Callable[[socket.socket], Awaitable[None]], access: Access, metrics: Metrics
) -> None:
    """Send this worker two requests, since FastAPI builds each route when it is first tried.

    Call it before there are clients: both are refused, and are kept out of the log and the metrics.
    """
    key = access.api_key or b""
    logging.disable(logging.INFO)
    for path in (speech.PATH, "/a-path-that-tries-every-route"):
        ours, theirs = socket.socketpair()
        await serve(theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        with contextlib.closing(writer):
            writer.write(b"POST %b HTTP/1.0\r\nX-API-Key: %b\r\n\r\n" % (path.encode(), key))
            await reader.read()
    logging.disable(logging.NOTSET)
    for counter in metrics.requests.values():
        counter.reset()


async def warm_speech(service: SpeechService) -> None:
    """Take a text as far as its prompt, and some audio through every encoder."""
    for checkpoint in service.engine.checkpoints:
        asked = SpeechRequest.parse({"input": _TEXT, "model": checkpoint.name})
        checkpoint.prompter.count_tokens(_TEXT)
        with contextlib.suppress(RequestError):  # some checkpoints have no default voice
            resolved = await service.resolve(asked, for_preview=True)
            await preview(resolved, _TEXT)
            checkpoint.prompter.prompt(replace(resolved.script, text=_TEXT))
    rate = service.engine.checkpoints[0].capabilities.sample_rate
    with contextlib.suppress(ModuleNotFoundError):  # PCM and WAV are served without PyAV
        for format in FORMATS:
            encoder = Encoder(AudioSpec(format, default_rate(format)), rate)
            encoder.encode(bytes(rate // 5 * 2))
            encoder.finish()
