"""The engine's process as its parent sees it: starting it, watching it and ending it."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Self

from motet.engine.child import Child
from motet.engine.endpoint import Endpoint
from motet.engine.messages import Attach, Fatal, Loading, Logged, Ready, Stats
from motet.engine.settings import Settings
from motet.errors import StartupError
from motet.models import hub, registry
from motet.models.source import Source

STUCK_SECONDS = 60.0
"""A loaded engine reports at least once a second. After this much silence, it counts as stuck."""


logger = logging.getLogger("motet")


def _names(settings: Settings) -> list[str]:
    """Say what the API calls each checkpoint. Requests choose by name, so each must be unique."""
    names = [hub.name_of(model) for model in settings.models]
    names[0] = settings.served_name or names[0]
    for index, name in enumerate(names):
        if name.lower() in map(str.lower, names[:index]):
            raise StartupError(
                f"Two checkpoints are called '{name}'. Leave one out, rename its folder, or put "
                "it first and give it another name with --served-name."
            )
    return names


class EngineProcess:
    """One engine process, from start to end. Its parent is the supervisor or the library's user."""

    def __init__(self, child: Child) -> None:
        self.on_loading: Callable[[Loading], None] = lambda _: None
        self.on_stats: Callable[[Stats], None] = lambda _: None
        self.device = Loading()
        """What the engine runs on. It is known once `find` has returned."""
        self.info: Ready | None = None
        self._child = child
        self._endpoint = Endpoint(child.socket, self._receive, self._note_lost)
        self._failure = ""
        self._silent_seconds = 0
        self._device_checked = asyncio.Event()  # it has accepted the settings, or has ended
        self._settled = asyncio.Event()  # it is ready, or has ended before that
        self._ended = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, settings: Settings) -> Self:
        """Start it before the checkpoint is found, so that it imports torch in the meantime."""
        return cls(await Child.start("motet.engine.core.process", settings))

    async def find(self, settings: Settings) -> list[Source]:
        """Find the checkpoints. Raises `StartupError`.

        The weights are downloaded only once the configs and the device have both been accepted.
        """
        codecs = await asyncio.to_thread(registry.check_all, settings.models, settings.codec)
        names = _names(settings)
        await self._device_checked.wait()
        if self.ended:
            raise StartupError(await self.failure())
        wanted = zip(settings.models, codecs, names, strict=True)
        return [await asyncio.to_thread(registry.find, *each) for each in wanted]

    async def load(self, sources: Sequence[Source]) -> Ready:
        """Wait until the checkpoints are loaded and warm. Raises `StartupError`."""
        self._endpoint.send(sources)
        await self._settled.wait()
        if self.info is None:
            raise StartupError(await self.failure())
        self._watcher = asyncio.create_task(self._watch())
        return self.info

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def connect(self) -> socket.socket:
        """Return a new socket to the engine, for one front end."""
        ours, theirs = socket.socketpair()
        if self._endpoint.closed:
            theirs.close()  # the front end learns at once that the engine has gone
        else:
            self._endpoint.send_socket(Attach(), theirs)
        return ours

    async def failure(self) -> str:
        """Wait until the process has ended, and say why it did."""
        await self._ended.wait()
        how = await self._child.wait()
        return self._failure or f"The engine's process ended {how}."

    async def close(self) -> None:
        """End the process, and return once its memory is free. It holds nothing worth saving."""
        self._kill("" if self.ended else "The engine was closed.")
        self._endpoint.close()
        self._note_lost()
        await self._child.wait()

    def _receive(self, message: Loading | Ready | Stats | Logged | Fatal) -> None:
        match message:
            case Loading():
                self.device = message
                self._device_checked.set()
                self.on_loading(message)
            case Ready():
                self.info = message
                self._settled.set()
            case Stats():
                self._silent_seconds = 0
                self.on_stats(message)
            case Logged():
                logger.log(message.level, "%s", message.text)
            case Fatal():
                self._kill(message.message)

    async def _watch(self) -> None:
        # Ticks are counted, not clock time, so that a suspended machine is not taken for stuck.
        while self._silent_seconds < STUCK_SECONDS:
            await asyncio.sleep(1)
            self._silent_seconds += 1
        self._kill(f"The engine is stuck: it has made no progress for {STUCK_SECONDS:.0f} s.")

    def _kill(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._child.kill()

    def _note_lost(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._ended.set()
        self._device_checked.set()
        self._settled.set()
