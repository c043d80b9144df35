"""Turns a model's PCM into the bytes of one response or file."""

import struct

import numpy as np

from motet.audio.formats import AudioSpec, Encoding

_OPEN_ENDED = 0xFFFFFFFF
_FLAC_LENGTH = slice(21, 26)
"""Where FLAC's header counts the samples, in the low 36 bits."""
_WAV_TAGS_AND_SIZES: dict[Encoding, tuple[int, int]] = {
    "s16": (1, 2),
    "f32": (3, 4),
    "alaw": (6, 1),
    "mulaw": (7, 1),
}


def passes_through(spec: AudioSpec, source_rate: int) -> bool:
    """Return whether the caller gets the model's own samples, so that encoding costs nothing."""
    return spec in (AudioSpec("pcm", source_rate), AudioSpec("wav", source_rate))


class Encoder:
    """One set of filters and one codec serve the whole file, so its segments have no seams.

    Its methods block. `speech/encode_queue.py` decides when they run.
    """

    def __init__(self, spec: AudioSpec, source_rate: int) -> None:
        self._spec = spec
        self._encoding = spec.format if spec.format in ("mulaw", "alaw") else spec.encoding
        self._samples = 0
        self._finished = False
        self._head = b""
        self._filters = self._compressor = self._g711 = None
        if passes_through(spec, source_rate):
            return
        from motet.audio import ffmpeg  # loading FFmpeg is slow, and plain PCM does not need it

        if (spec.sample_rate, spec.speed, spec.volume) != (source_rate, 1, 1):
            self._filters = ffmpeg.Filters(spec, source_rate)
        if spec.is_compressed:
            self._compressor = ffmpeg.Compressor(spec)
        elif self._encoding in ("mulaw", "alaw"):
            self._g711 = ffmpeg.g711_table(self._encoding)

    @property
    def seconds(self) -> float:
        """How long the bytes that have been returned take to play."""
        if self._compressor and not self._finished:
            return self._compressor.playable_samples / self._spec.sample_rate
        return self._samples / self._spec.sample_rate

    def encode(self, pcm: bytes) -> bytes:
        """Return the next bytes, which may be none. The header comes only with the first audio."""
        data = self._write(self._filters.push(pcm) if self._filters and pcm else pcm)
        return self._begin(data) if data and not self._head else data

    def finish(self) -> bytes:
        """Return what the filters and the codec still hold, and close the container."""
        self._finished = True
        data = self._write(self._filters.finish()) if self._filters else b""
        if self._compressor:
            data += self._compressor.finish()
        return data if self._head else self._begin(data)

    def exact_header(self) -> bytes:
        """After `finish`, write this over the file's first bytes, so that they state its length."""
        if self._spec.format == "wav":
            return self._wav_header(self._samples)
        if self._spec.format == "flac":
            field = int.from_bytes(self._head[_FLAC_LENGTH]) | self._samples
            return self._head[: _FLAC_LENGTH.start] + field.to_bytes(5)
        return b""

    def _write(self, pcm: bytes) -> bytes:
        if not pcm:
            return pcm
        self._samples += len(pcm) // 2
        if self._compressor:
            return self._compressor.push(pcm)
        if self._g711 is not None:
            return self._g711.take(np.frombuffer(pcm, np.uint16)).tobytes()
        if self._encoding == "f32":
            return (np.frombuffer(pcm, np.int16) / np.float32(32768)).tobytes()
        return pcm

    def _begin(self, data: bytes) -> bytes:
        if self._spec.format == "wav":
            data = self._wav_header(_OPEN_ENDED) + data
        self._head = data[: _FLAC_LENGTH.stop]
        return data

    def _wav_header(self, samples: int) -> bytes:
        """Return the header. Audio past the format's 4 GiB is marked as having no length."""
        rate, (tag, width) = self._spec.sample_rate, _WAV_TAGS_AND_SIZES[self._encoding]
        return struct.pack(
            "<4sI4s4sIHHIIHH4sI",
            *(b"RIFF", min(samples * width + 36, _OPEN_ENDED), b"WAVE"),
            *(b"fmt ", 16, tag, 1, rate, width * rate, width, 8 * width),
            *(b"data", min(samples * width, _OPEN_ENDED)),
        )
