"""One running generation, as the front end holds it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from motet.engine.messages import Audio, Cancel, Command, Failed, Feed, Finished, Pause, Retime
from motet.errors import RequestError

JOIN_BYTES = 1 << 16
"""Waiting chunks are joined up to this size, so that a busy server catches up in fewer writes."""


class Generation:
    """Yields chunks of PCM, and sets `finished` when they end. A failure raises `RequestError`.

    Use it as a context manager, or call `cancel`: nothing else frees an abandoned slot.
    The engine pauses it while more than `backlog_limit` bytes are unread.
    """

    def __init__(self, id: int, send: Callable[[Command], None], backlog_limit: int) -> None:
        self.id = id
        self.finished: Finished | None = None
        self.received = 0
        """How many bytes of PCM have arrived, whether or not they have been read."""
        self.prebuffer = 0.0
        """The latest `Audio.prebuffer`."""
        self._send = send
        self._backlog_limit = backlog_limit
        self._chunks: deque[bytes] = deque()
        self._backlog = 0
        self._paused = False
        self._open = True
        self._failure: Failed | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while self._open and not self._chunks:
            self._changed.clear()
            await self._changed.wait()
        if self._chunks:
            pcm = self._chunks.popleft()
            while self._chunks and len(pcm) < JOIN_BYTES:
                pcm += self._chunks.popleft()
            self._count_backlog(-len(pcm))
            return pcm
        if self._failure:
            raise RequestError(self._failure.code, self._failure.message)
        raise StopAsyncIteration

    def feed(self, ids: tuple[int, ...], final: bool) -> None:
        """Extend a live prompt with what `Prompter.more` gave."""
        self._send(Feed(self.id, ids, final))

    def retime(self, starts_at: float) -> None:
        """Say when the first sample is played, or would have been if it had not been trimmed."""
        self._send(Retime(self.id, starts_at))

    def cancel(self) -> None:
        """Free the slot, drop unread audio and end the iteration. It is safe after the end too."""
        if self._open:
            self._send(Cancel(self.id))
        self._open = False
        self._chunks.clear()
        self._changed.set()

    def deliver(self, event: Audio | Finished | Failed) -> None:
        if isinstance(event, Audio):
            self._chunks.append(event.pcm)
            self.received += len(event.pcm)
            self.prebuffer = event.prebuffer
            self._count_backlog(len(event.pcm))
        elif isinstance(event, Finished):
            self.finished, self._open = event, False
        else:
            self._failure, self._open = event, False
        self._changed.set()

    def _count_backlog(self, change: int) -> None:
        self._backlog += change
        paused = self._backlog >= self._backlog_limit
        if self._open and paused != self._paused:
            self._paused = paused
            self._send(Pause(self.id, paused))
