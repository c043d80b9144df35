"""Runs FFmpeg's filters, codecs and containers, through PyAV."""

import contextlib
import gc
import math
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import TypeVar

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from motet.audio.formats import AudioSpec, Format, default_bit_rate

T = TypeVar("T")

_FLUSH_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class _Recipe:
    codec: str
    sample_format: str
    codec_options: dict[str, str]
    container: str | None = None
    container_options: dict[str, str] = field(default_factory=dict)
    held_packets: int = 0
    """How many packets the container keeps back until later ones arrive."""


# docs/performance.md gives what these settings cost, and what they do to speech.
RECIPES: dict[Format, _Recipe] = {
    # Without the bit reservoir, a frame can be sent before the next one has been encoded.
    "mp3": _Recipe("libmp3lame", "s16p", {"compression_level": "7", "reservoir": "0"}),
    # By default, Ogg holds back a second of audio for each page.
    "opus": _Recipe(
        "libopus", "s16", {"compression_level": "5"}, "ogg", {"page_duration": "20000"}, 1
    ),
    "aac": _Recipe("aac", "fltp", {"aac_coder": "fast"}, "adts"),
    "flac": _Recipe("flac", "s16", {"frame_size": "512"}, "flac", {"metadata_header_padding": "0"}),
}


class Filters:
    """Changes the tempo, volume and sample rate of one stream of 16-bit PCM."""

    def __init__(self, spec: AudioSpec, source_rate: int) -> None:
        self._source_rate = source_rate
        self._speed = spec.speed
        self._stretch = Fraction(spec.sample_rate, source_rate) / Fraction(spec.speed)
        self._samples_in = self._samples_out = 0
        self._early = b""  # output beyond what the input so far accounts for
        self._graph = graph = av.filter.Graph()
        graph.threads = 1
        source = graph.add_abuffer(
            sample_rate=source_rate, format="s16", layout="mono", time_base=Fraction(1, source_rate)
        )
        stages = [graph.add(*stage) for stage in _stages(spec, source_rate)]
        graph.link_nodes(source, *stages, graph.add("abuffersink")).configure()

    def __del__(self) -> None:
        _break_cycle(self._graph)

    def push(self, pcm: bytes) -> bytes:
        self._samples_in += len(pcm) // 2
        return self._filter(pcm)

    def finish(self) -> bytes:
        """Push the tail out with silence. The tempo filter's own flush would lose some of it."""
        samples = round(_FLUSH_SECONDS * max(1, self._speed) * self._source_rate)
        return self._filter(bytes(2 * samples))

    def _filter(self, pcm: bytes) -> bytes:
        """Run the filters, and cut the output to the exact length for the speed and sample rate."""
        self._graph.push(_frame(pcm, self._source_rate))
        pieces = [self._early]
        with contextlib.suppress(av.BlockingIOError):  # the graph wants more input
            while isinstance(frame := self._graph.pull(), av.AudioFrame):
                pieces.append(bytes(frame.planes[0])[: 2 * frame.samples])
        due = 2 * (math.ceil(self._samples_in * self._stretch) - self._samples_out)
        pcm = b"".join(pieces)
        pcm, self._early = pcm[:due], pcm[due:]
        self._samples_out += len(pcm) // 2
        return pcm


class Compressor:
    """Compresses one stream of 16-bit PCM."""

    def __init__(self, spec: AudioSpec) -> None:
        self._recipe = recipe = RECIPES[spec.format]
        self._rate = spec.sample_rate
        self._samples_in = self._samples_out = 0
        self._file = _UnseekableFile()
        self._container = None
        if recipe.container:
            options = {"flush_packets": "1", "fflags": "bitexact", **recipe.container_options}
            self._container = av.open(self._file, "w", recipe.container, container_options=options)
            stream = self._container.add_stream(recipe.codec, self._rate, recipe.codec_options)
            assert isinstance(stream, av.AudioStream)
            self._encode, codec = stream.encode, stream.codec_context
        else:
            codec = _audio_codec(recipe.codec, self._rate)
            codec.options = dict(recipe.codec_options)
            self._encode = codec.encode
        codec.layout, codec.format = av.AudioLayout("mono"), av.AudioFormat(recipe.sample_format)
        codec.bit_rate = spec.bit_rate or default_bit_rate(spec.format, self._rate)
        codec.thread_count = 1  # or each response starts a thread for every core
        self._codec = codec

    def __del__(self) -> None:
        if self._container:
            self._container.close()
        for resampler in _parts(self._codec, av.AudioResampler):
            for graph in _parts(resampler, av.filter.Graph):
                _break_cycle(graph)

    @property
    def playable_samples(self) -> int:
        """How much of the input a player can decode from the bytes that have been returned."""
        return max(0, self._samples_out - self._recipe.held_packets * self._codec.frame_size)

    def push(self, pcm: bytes) -> bytes:
        frame = _frame(pcm, self._rate)
        frame.pts, frame.time_base = self._samples_in, Fraction(1, self._rate)
        self._samples_in += frame.samples
        return self._write(frame)

    def finish(self) -> bytes:
        if not self._container:
            return self._write(None)
        self._container.start_encoding()
        data = self._write(None)
        self._container.close()
        return data + self._file.take()

    def _write(self, frame: av.AudioFrame | None) -> bytes:
        packets = self._encode(frame)
        if packets:  # their times start below zero, by the length of the codec's priming
            self._samples_out = (packets[-1].pts or 0) + (packets[-1].duration or 0)
        if not self._container:
            return b"".join(map(bytes, packets))
        if packets:  # with none, the container would write its header before any sound
            self._container.mux(packets)
        return self._file.take()


@cache
def g711_table(law: str) -> NDArray[np.uint8]:
    """Return the `mulaw` or `alaw` byte for each 16-bit sample, indexed as an unsigned number."""
    codec = _audio_codec(f"pcm_{law}", 8000)
    codec.layout, codec.format = av.AudioLayout("mono"), av.AudioFormat("s16")
    packets = codec.encode(_frame(np.arange(1 << 16, dtype=np.uint16).tobytes(), 8000))
    return np.frombuffer(b"".join(map(bytes, packets)), np.uint8)


class _UnseekableFile:
    """Collects a container's output. If it could seek, it would change bytes that were sent."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._pieces.append(data)

    def take(self) -> bytes:
        data, self._pieces = b"".join(self._pieces), []
        return data


def _audio_codec(name: str, sample_rate: int) -> av.AudioCodecContext:
    codec = av.CodecContext.create(name, "w")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate = sample_rate
    return codec


def _frame(pcm: bytes, sample_rate: int) -> av.AudioFrame:
    frame = av.AudioFrame("s16", "mono", len(pcm) // 2)
    frame.planes[0].update(pcm)
    frame.sample_rate = sample_rate
    return frame


def _stages(spec: AudioSpec, source_rate: int) -> list[tuple[str, str]]:
    stages = []
    if spec.speed != 1:
        # `atempo` holds back up to a whole input frame, so it is given short ones.
        stages.append(("asetnsamples", str(source_rate // 50)))
        # One `atempo` reaches down to 0.5, and above 2 it skips samples instead of blending them.
        tempos = [spec.speed] if 0.5 <= spec.speed <= 2 else [spec.speed**0.5] * 2
        stages += [("atempo", str(tempo)) for tempo in tempos]
    if spec.volume != 1:
        stages.append(("volume", str(spec.volume)))
    if spec.volume > 1:  # turns the gain down around a peak, which would otherwise be clipped
        stages.append(("alimiter", "limit=0.95:level=0:latency=1"))
    return [*stages, ("aformat", f"sample_fmts=s16:sample_rates={spec.sample_rate}")]


def _break_cycle(graph: av.filter.Graph) -> None:
    """Let reference counting free a graph.

    PyAV's graph and its filters refer to each other, and it has no method to close them. The
    garbage collector cannot see their native memory, so thousands would pile up before it ran.
    """
    for part in gc.get_referents(graph):
        if isinstance(part, dict | list):
            part.clear()


def _parts(owner: object, kind: type[T]) -> list[T]:
    """Find the attributes of a compiled object, which Python cannot reach by name."""
    return [part for part in gc.get_referents(owner) if isinstance(part, kind)]
