"""Turns a clip's file into its encoding, and remembers the result.

The engine keeps the encodings for all front ends. Each front end also keeps those that it has
used lately, so that a request in a known voice waits for no decoding and no round trip.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np

from motet.audio import clips
from motet.engine.client import Checkpoint, Engine
from motet.models.prompt import EncodedClip, Samples

CAPACITY = 1024
"""A front end keeps this many encodings. The longest clip's takes about 50 kB."""

T = TypeVar("T")
_Key: TypeAlias = tuple[int, str, float]
"""The checkpoint's index, the file's digest, and the seconds of silence after the clip."""


@dataclass(slots=True)
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    waiters: int = 0


class _Flights(Generic[T]):
    """Callers who want the same result share a task, which is cancelled when the last leaves."""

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
        self._kept: OrderedDict[_Key, EncodedClip] = OrderedDict()
        self._decoding: _Flights[Samples] = _Flights()
        self._encoding: _Flights[EncodedClip] = _Flights()

    def find(self, checkpoint: Checkpoint, digest: str, padding: float) -> EncodedClip | None:
        if clip := self._kept.get(key := (checkpoint.index, digest, padding)):
            self._kept.move_to_end(key)
            self.on_lookup("hit")
        return clip

    async def encode(
        self,
        checkpoint: Checkpoint,
        file: bytes | Sequence[bytes],
        digest: str,
        padding: float,
        field: str,
        vet: Callable[[int], None],
        shortest: float = clips.MIN_CLIP_SECONDS,
    ) -> EncodedClip:
        """Encode a clip's file, or several end to end, with `padding` seconds of silence after.

        `vet` is told the number of samples before the engine works on them, and may raise.
        """
        if clip := self.find(checkpoint, digest, padding):
            return clip
        key, rate = (checkpoint.index, digest, padding), checkpoint.capabilities.sample_rate
        if key not in self._encoding.running:
            samples = await self._decoding.share(
                (digest, rate, field, shortest), lambda: self._decode(file, rate, field, shortest)
            )
            samples = np.pad(samples, (0, round(padding * rate)))
            vet(len(samples))
            if clip := self.find(
                checkpoint, digest, padding
            ):  # another request got there meanwhile
                return clip
        if key in self._encoding.running:
            self.on_lookup("hit")
            return await self._encoding.join(key)
        return await self._encoding.share(key, lambda: self._encode(key, samples))

    async def _decode(
        self, file: bytes | Sequence[bytes], rate: int, field: str, shortest: float
    ) -> Samples:
        with self._engine.holding_place():
            files = [file] if isinstance(file, bytes) else file
            return np.concatenate(
                [await clips.load_async(each, rate, field, shortest) for each in files]
            )

    async def _encode(self, key: _Key, samples: Samples) -> EncodedClip:
        encoded = await self._engine.encode(key, samples, checkpoint=key[0])
        self.on_lookup("hit" if encoded.cached else "miss")
        self._kept[key] = encoded.clip
        if len(self._kept) > self._capacity:
            self._kept.popitem(last=False)
        return encoded.clip
