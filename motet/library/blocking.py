"""motet as a library for plain scripts: `AsyncSynthesizer`, on an event loop of its own."""

import asyncio
import os
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from typing import Any, BinaryIO, Self, TypeVar

from motet.engine.settings import DEFAULT_MODEL
from motet.errors import MotetError
from motet.library.asynchronous import AsyncSynthesizer, Report, Speech, check_same_process

T = TypeVar("T")


class Synthesizer:
    """One model, loaded at once. Threads may share it, and their calls are batched.

    `settings` are the engine's flags of `motet serve`, and `options` the fields of a request.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        voices_dir: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._inner = AsyncSynthesizer(model, voices_dir=voices_dir, **settings)
        self._process_id = os.getpid()
        self._loop = asyncio.new_event_loop()
        stop = asyncio.Event()
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._inner, stop), name="motet", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stop.set)
        try:
            self._run(self._inner.start)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Unload the model. In a forked child it does nothing, since the parent owns it."""
        if os.getpid() == self._process_id:
            self._stop()
            self._thread.join()

    def voices(self) -> list[str]:
        return self._run(self._inner.voices)

    def say(self, text: str, **options: Any) -> Speech:
        """Return all of the speech at once."""
        return self._run(lambda: self._inner.say(text, **options))

    def stream(self, text: str, **options: Any) -> Generator[bytes]:
        """Yield the speech as it is made. Leaving the loop stops the work."""
        chunks = self._inner.stream(text, **options)
        while chunk := self._run(lambda: anext(chunks, b"")):
            yield chunk  # if the caller stops here, asyncio closes `chunks` when it is collected

    def save(
        self,
        text: str,
        file: str | os.PathLike[str] | BinaryIO,
        *,
        progress: Callable[[float], None] | None = None,
        **options: Any,
    ) -> Report:
        """Write a text of any length, in bounded memory. `progress` is told the fraction done.

        The file's extension gives the format. A path's file appears only once it is complete.
        `progress` runs in the calling thread, so it may use the synthesizer, and delays nobody.
        """
        fractions: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        future = self._submit(
            lambda: self._inner.save(text, file, progress=fractions.put, **options)
        )
        future.add_done_callback(lambda _: fractions.put(None))
        try:
            while (fraction := fractions.get()) is not None:
                if progress:
                    progress(fraction)
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, or an error in `progress`

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        async def call() -> T:
            return await work()

        if not self._stop.alive:
            raise MotetError("The synthesizer has been closed.")
        check_same_process(self._process_id)
        if threading.current_thread() is self._thread:  # it would wait for itself
            raise MotetError("The synthesizer cannot be called from a file's `write` method.")
        return asyncio.run_coroutine_threadsafe(call(), self._loop)


def _serve(loop: asyncio.AbstractEventLoop, inner: AsyncSynthesizer, stop: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stop.wait())
        runner.run(inner.close())
