"""The encoder of one response. Plain PCM passes straight through; the rest goes to a thread."""

import asyncio
import struct
from collections.abc import AsyncIterable, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from motet.audio.formats import Format

if TYPE_CHECKING:
    from motet.audio.transcoder import Transcoder

_OPEN_ENDED = 0xFFFFFFFF
_SLICE_BYTES = 1 << 16
"""Long audio is encoded in turns of this size, so that it can be cancelled and lets others by."""
_FLAC_LENGTH = slice(21, 26)
"""Where STREAMINFO counts the samples, in the low 36 bits."""

# Threads of their own, so that a stream never waits behind the decoding of an upload.
_threads = ThreadPoolExecutor(thread_name_prefix="motet-encoder")


class Encoder:
    """Holds one tempo filter, one resampler and one container across all of a response."""

    def __init__(
        self, format: Format, source_rate: int, sample_rate: int, speed: float = 1.0
    ) -> None:
        self.format = format
        self.sample_rate = sample_rate
        self._source_rate = source_rate
        self._speed = speed
        self._plain = format in ("pcm", "wav") and sample_rate == source_rate and speed == 1
        self._transcoder: Transcoder | None = None
        self._samples = 0
        self._head = b""

    @property
    def seconds(self) -> float:
        """The length of what has been encoded, as it is heard."""
        return self._samples / self.sample_rate

    async def encode(self, pcm: bytes) -> bytes:
        """Empty while a codec gathers its next frame. A header leaves with the first audio."""
        if self._plain:
            self._samples += len(pcm) // 2
            data = pcm
        else:
            starts = range(0, len(pcm), _SLICE_BYTES)
            data = b"".join([await self._transcode(pcm[i : i + _SLICE_BYTES]) for i in starts])
        return self._begin(data) if data and not self._head else data

    async def finish(self) -> bytes:
        """Drain the filters and the codec, and close the container."""
        data = b"" if self._plain else await self._transcode(None)
        return data if self._head else self._begin(data)

    async def stream(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Encode and finish, yielding no empty piece."""
        async for pcm in chunks:
            if data := await self.encode(pcm):
                yield data
        if data := await self.finish():
            yield data

    async def whole(self, pcm: bytes) -> bytes:
        """A complete file, with its length in the header."""
        data = await self.encode(pcm) + await self.finish()
        header = self.exact_header()
        return header + data[len(header) :]

    def exact_header(self) -> bytes:
        """Once finished: what to write over the first bytes, so that they state the length."""
        if self.format == "wav":
            return _wav_header(self.sample_rate, 2 * self._samples)
        if self.format == "flac":
            field = int.from_bytes(self._head[_FLAC_LENGTH]) | self._samples
            return self._head[: _FLAC_LENGTH.start] + field.to_bytes(5)
        return b""

    def _begin(self, data: bytes) -> bytes:
        if self.format == "wav":
            data = _wav_header(self.sample_rate, _OPEN_ENDED) + data
        self._head = data[: _FLAC_LENGTH.stop]
        return data

    async def _transcode(self, pcm: bytes | None) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(_threads, self._work, pcm)

    def _work(self, pcm: bytes | None) -> bytes:
        if not self._transcoder:
            from motet.audio.transcoder import Transcoder  # plain PCM needs no PyAV

            self._transcoder = Transcoder(
                self.format, self._source_rate, self.sample_rate, self._speed
            )
        data = self._transcoder.finish() if pcm is None else self._transcoder.encode(pcm)
        self._samples = self._transcoder.samples
        return data


def _wav_header(sample_rate: int, size: int) -> bytes:
    """Audio past the format's 4 GiB is marked open-ended, like a stream."""
    return struct.pack(
        "<4sI4s4sIHHIIHH4sI",
        *(b"RIFF", min(size + 36, _OPEN_ENDED), b"WAVE"),
        *(b"fmt ", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16),  # PCM, mono, 16 bits
        *(b"data", min(size, _OPEN_ENDED)),
    )
