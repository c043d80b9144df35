"""A real server around an engine that the test moves by hand, so that order is never luck."""

import asyncio
import base64
import dataclasses

import httpx
import numpy as np
import pytest

from motet.engine.client import Checkpoint, Engine
from motet.engine.messages import Audio, Failed, Finished, Ready, Submit
from motet.engine.settings import Settings
from motet.models import registry
from motet.server.access import Access
from motet.server.app import create_app
from motet.server.listener import listen
from motet.server.state import ServerState
from motet.server.web import WebServer
from motet.speech.service import SpeechService
from motet.voices.store import VoiceStore
from tests.servers import PATIENCE
from tests.speech.scripted import allow_any_pace
from tests.speech.scripted import wav as wav_file


class Puppet(Engine):
    """It has the real prompter and no process: it makes no step unless the test does."""

    def __init__(self, prompter):
        super().__init__(Settings("demo"))
        self.prompter, self.state = prompter, "ready"
        self.info = Ready("cpu", "float32", 8, 8192, 2048, 0)
        self.service = ServerState(SpeechService(self, VoiceStore(None)))

    @property
    def checkpoints(self):
        return (Checkpoint(0, "demo", self.prompter),)

    @property
    def running(self):
        return list(self._generations)

    async def command(self, kind):
        async with asyncio.timeout(PATIENCE):
            while not isinstance(command := await self._queue.get(), kind):
                pass
        return command

    async def submitted(self):
        return (await self.command(Submit)).id

    def sound(self, id, seconds=0.08):
        pcm = np.full(round(seconds * 24000), 8000 + id % 1000, np.int16).tobytes()
        self._route(Audio(id, pcm))
        return pcm

    def finish(self, id, reason="stop", codes=None):
        codes = np.zeros((5, 16), np.int32) if codes is None else codes
        self._route(Finished(id, reason, 5, 0.0, codes))

    def fail(self, id, code="generation_failed"):
        self._route(Failed(id, code, "It broke."))

    def die(self):
        self._fail()

    async def speak(self, reason="stop", seconds=0.08):
        """Make all of the next generation."""
        id = await self.submitted()
        pcm = self.sound(id, seconds)
        self.finish(id, reason)
        return pcm

    def metric(self, name, **labels):
        return self.service.metrics.registry.get_sample_value(f"motet_{name}", labels)


@pytest.fixture(scope="session")
def demo_prompter():
    return registry.prompter(registry.find("demo", None))


@pytest.fixture
def access():
    """The puppet's access rules. Parametrize this name to give it others."""
    return Access.from_options("127.0.0.1", None, [])


@pytest.fixture
async def puppet(demo_prompter, access, caplog, monkeypatch):
    allow_any_pace(monkeypatch)
    engine = Puppet(demo_prompter)
    server = WebServer(create_app(engine.service, access))
    engine.web = server
    with listen("127.0.0.1", 0) as listener:
        engine.address = listener.getsockname()
        engine.url, engine.ws_url = (f"{s}://127.0.0.1:{engine.address[1]}" for s in ("http", "ws"))
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(  # `verify` would load certificates, which is slow
            base_url=engine.url, timeout=PATIENCE, trust_env=False, verify=False
        ) as engine.http:
            yield engine
        await asyncio.sleep(0)  # a test that never waited has not let the server start
        serving.cancel()  # quicker than `should_exit`, which is polled
        await server.shutdown([listener])
    assert engine.service.idle and not engine.running, "a closed socket left work behind"
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
async def cloning(puppet, monkeypatch):
    """Lets the puppet clone, and gives a clip for it."""
    capabilities = puppet.prompter.capabilities
    capabilities = dataclasses.replace(capabilities, supports=capabilities.supports | {"ref_audio"})
    monkeypatch.setattr(puppet.prompter, "capabilities", capabilities)
    tone = (8000 * np.sin(np.arange(48000) / 10)).astype(np.int16)
    wav = wav_file(tone)
    return "data:audio/wav;base64," + base64.b64encode(wav).decode()
