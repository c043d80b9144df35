"""The life of `motet serve`: listen, load, serve, and then drain or fail."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import signal
import socket
import time
from pathlib import Path

import uvloop

from motet.engine.client import Engine
from motet.engine.settings import Settings
from motet.errors import MotetError
from motet.server.app import create_app
from motet.server.limits import DRAIN_SECONDS
from motet.server.listener import accept_sockets, listen, url_of
from motet.server.logs import configure_logging
from motet.server.state import ServerState
from motet.server.web import PARTING_SECONDS, WebServer
from motet.speech.service import SpeechService
from motet.voices.store import VoiceStore

logger = logging.getLogger("motet")


def run(settings: Settings, host: str, port: int, api_key: str | None, voices_dir: Path) -> None:
    """Return after a signal. Raise `MotetError` if the engine cannot start, or dies."""
    configure_logging()
    with listen(host, port) as listener:
        server = ServerState(SpeechService(Engine(settings), VoiceStore(voices_dir)))
        uvloop.run(_serve(server, WebServer(create_app(server, api_key)), listener))


async def _serve(server: ServerState, web: WebServer, listener: socket.socket) -> None:
    hurry = asyncio.Event()  # a second signal cuts the drain short
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: (hurry if server.draining.is_set() else server.draining).set()
        )
    serving = asyncio.create_task(web.serve(accept_sockets(listener)))
    engine = asyncio.create_task(_run_engine(server, url_of(listener)))
    signalled = asyncio.create_task(server.draining.wait())
    try:
        await asyncio.wait([serving, engine, signalled], return_when=asyncio.FIRST_COMPLETED)
        if server.engine.state == "loading" and signalled.done():
            engine.cancel()
            await asyncio.wait([engine])
            os._exit(0)  # a download cannot be interrupted, and a usual exit would wait for it
        if server.engine.state == "ready" and signalled.done():
            await _drain(server, web, hurry)
        if server.engine.state == "failed" or engine.done():
            await engine  # which raises the cause
    finally:
        web.should_exit = True
        await serving
        await server.engine.close()


async def _run_engine(server: ServerState, url: str) -> None:
    engine = server.engine
    logger.info("Loading %s. Listening on %s", engine.settings.model, url)
    began = time.monotonic()
    await engine.start()
    server.metrics.watch(engine)
    with contextlib.suppress(ModuleNotFoundError):  # PCM and WAV are served without PyAV
        importlib.import_module("motet.audio.transcoder")  # not while streams wait
    # A collection stops every stream, so the young ones are kept small and the full ones rare.
    gc.freeze()
    gc.set_threshold(2000, 3, 200)
    if notice := engine.prompter.capabilities.notice:
        logger.warning("%s", notice)
    info = engine.info
    held = f", {info.memory_bytes / 1e9:.1f} GB of GPU tensors" if info.memory_bytes else ""
    logger.info(
        f"Ready after {time.monotonic() - began:.1f} s: {engine.name} on {info.device} in"
        f" {info.dtype}, {info.max_streams} streams, {info.kv_tokens:,} KV tokens{held}."
        f" Try it at {url}"
    )
    reason = await engine.failure()
    await asyncio.sleep(PARTING_SECONDS)
    raise MotetError(reason)


async def _drain(server: ServerState, web: WebServer, hurry: asyncio.Event) -> None:
    logger.info("Draining for up to %.0f s. Signal again to stop now.", DRAIN_SECONDS)
    deadline = time.monotonic() + DRAIN_SECONDS
    while not server.idle:
        if time.monotonic() > deadline or hurry.is_set() or server.engine.state != "ready":
            await server.engine.close()  # whatever is still running fails, visibly
            await asyncio.sleep(PARTING_SECONDS)
            return
        await asyncio.sleep(0.05)
    # The last bytes of a finished response may still be on their way to a slow reader.
    web.config.timeout_graceful_shutdown = max(int(deadline - time.monotonic()), PARTING_SECONDS)
