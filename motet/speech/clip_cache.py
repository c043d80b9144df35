"""Encoded clips, kept by content, so that a voice is worked out once."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from motet.audio import clips
from motet.engine.client import Engine
from motet.errors import FULL, RequestError
from motet.models.prompt import EncodedClip, Samples

CAPACITY = 1024
"""Clips. The encoding of the longest is about 50 kB."""

T = TypeVar("T")


@dataclass(slots=True)
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    waiters: int = 0


class _Flights(Generic[T]):
    """Those who want the same thing share one task, which is cancelled when the last one leaves."""

    def __init__(self) -> None:
        self.running: dict[Hashable, _Flight[T]] = {}

    async def share(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self.running:
            self.running[key] = _Flight(asyncio.create_task(work()))
        return await self.join(key)

    async def join(self, key: Hashable) -> T:
        flight = self.running[key]
        flight.waiters += 1
        try:
            await asyncio.wait([flight.task])
            return flight.task.result()
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                del self.running[key]
                flight.task.cancel()


class ClipCache:
    """A clip is known by the digest of its file and by the silence put after it, never by name."""

    def __init__(self, engine: Engine, capacity: int = CAPACITY) -> None:
        self.on_lookup: Callable[[Literal["hit", "miss"]], None] = lambda _: None
        self._engine = engine
        self._capacity = capacity
        self._kept: OrderedDict[tuple[str, float], EncodedClip] = OrderedDict()
        self._decoding: _Flights[Samples] = _Flights()
        self._encoding: _Flights[EncodedClip] = _Flights()

    def find(self, digest: str, padding: float) -> EncodedClip | None:
        if clip := self._kept.get((digest, padding)):
            self._kept.move_to_end((digest, padding))
            self.on_lookup("hit")
        return clip

    async def encode(
        self, file: bytes, digest: str, padding: float, field: str, vet: Callable[[int], None]
    ) -> EncodedClip:
        """`vet` is told the number of samples before the engine works on them, and may raise."""
        if clip := self.find(digest, padding):
            return clip
        key, rate = (digest, padding), self._engine.prompter.capabilities.sample_rate
        if key in self._encoding.running:
            self.on_lookup("hit")
            return await self._encoding.join(key)
        if self._engine.full:
            raise RequestError("overloaded", FULL)
        samples = await self._decoding.share(
            (digest, field), lambda: asyncio.to_thread(clips.load, file, rate, field)
        )
        samples = np.pad(samples, (0, round(padding * rate)))
        vet(len(samples))
        if clip := self.find(digest, padding):  # another request got there meanwhile
            return clip
        self.on_lookup("hit" if key in self._encoding.running else "miss")
        return await self._encoding.share(key, lambda: self._keep(key, samples))

    async def _keep(self, key: tuple[str, float], samples: Samples) -> EncodedClip:
        clip = self._kept[key] = await self._engine.encode(samples)
        if len(self._kept) > self._capacity:
            self._kept.popitem(last=False)
        return clip
