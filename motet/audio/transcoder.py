"""Tempo, rate, codec and container, by PyAV. Every call blocks, so it belongs on a thread."""

import contextlib
import gc
import itertools
import math
import weakref
from dataclasses import dataclass, field
from fractions import Fraction

import av
import av.filter
import numpy as np

from motet.audio.formats import Format

_FLUSH_SECONDS = 0.5
_COLLECT_EVERY = 50
"""PyAV's filter graphs are reference cycles, whose native memory the collector does not count."""

_made = itertools.count(1)


@dataclass(frozen=True, slots=True)
class _Recipe:
    container: str
    codec: str
    sample_format: str = "s16"
    bit_rate: int = 0
    container_options: dict[str, str] = field(default_factory=dict)
    codec_options: dict[str, str] = field(default_factory=dict)


_RECIPES: dict[Format, _Recipe] = {
    "mp3": _Recipe("mp3", "libmp3lame", "s16p", 64000, {"id3v2_version": "0", "write_xing": "0"}),
    # By default, Ogg holds back a second of audio for each page.
    "opus": _Recipe("ogg", "libopus", "s16", 48000, {"page_duration": "20000"}),
    "aac": _Recipe("adts", "aac", "fltp", 64000),
    "flac": _Recipe(
        "flac", "flac", "s16", 0, {"metadata_header_padding": "0"}, {"frame_size": "512"}
    ),
    "wav": _Recipe("s16le", "pcm_s16le"),  # its header is the encoder's
    "pcm": _Recipe("s16le", "pcm_s16le"),
    "mulaw": _Recipe("mulaw", "pcm_mulaw"),
    "alaw": _Recipe("alaw", "pcm_alaw"),
}


class _Pipe:
    """A file that cannot seek, so that no muxer goes back to what has been sent."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._pieces.append(data)

    def take(self) -> bytes:
        data, self._pieces = b"".join(self._pieces), []
        return data


class Transcoder:
    def __init__(self, format: Format, source_rate: int, sample_rate: int, speed: float) -> None:
        if next(_made) % _COLLECT_EVERY == 0:
            gc.collect()
        self.samples = 0
        """Given to the codec so far, at the output's rate."""
        self._source_rate = source_rate
        self._source_samples = 0
        self._stretch = Fraction(sample_rate, source_rate) / Fraction(speed)
        self._early = b""  # filtered audio beyond what the input so far accounts for
        self._filters = _filters(source_rate, sample_rate, speed)
        self._pipe = _Pipe()
        recipe = _RECIPES[format]
        options = {"flush_packets": "1", "fflags": "bitexact", **recipe.container_options}
        self._container = av.open(self._pipe, "w", recipe.container, container_options=options)
        weakref.finalize(self, self._container.close)  # if abandoned: a codec holds megabytes
        stream = self._container.add_stream(
            recipe.codec, sample_rate, recipe.codec_options, layout="mono"
        )
        assert isinstance(stream, av.AudioStream)
        stream.format = av.AudioFormat(recipe.sample_format)
        stream.bit_rate = min(recipe.bit_rate, 4 * sample_rate)
        stream.codec_context.thread_count = 1  # or each response starts a thread for every core
        self._stream = stream

    def encode(self, pcm: bytes) -> bytes:
        self._source_samples += len(pcm) // 2
        self._mux(self._filter(pcm))
        return self._pipe.take()

    def finish(self) -> bytes:
        # Silence pushes the tail out, and is cut off again. The tempo filter's own flush loses
        # the last few hundredths of a second.
        self._mux(self._filter(bytes(2 * round(_FLUSH_SECONDS * self._source_rate))))
        self._container.start_encoding()
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._pipe.take()

    def _filter(self, pcm: bytes) -> bytes:
        self._filters.push(_frame(pcm, self._source_rate))
        pieces = []
        with contextlib.suppress(av.BlockingIOError):  # it wants more input
            while isinstance(frame := self._filters.pull(), av.AudioFrame):
                pieces.append(frame.to_ndarray().tobytes())
        return b"".join(pieces)

    def _mux(self, pcm: bytes) -> None:
        due = math.ceil(self._source_samples * self._stretch) - self.samples
        pcm = self._early + pcm
        pcm, self._early = pcm[: 2 * due], pcm[2 * due :]
        if pcm:
            frame = _frame(pcm, self._stream.sample_rate)
            frame.pts, frame.time_base = self.samples, Fraction(1, frame.sample_rate)
            self.samples += frame.samples
            if packets := self._stream.encode(frame):  # an empty `mux` would send a bare header
                self._container.mux(packets)


def _frame(pcm: bytes, sample_rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, np.int16)[None], "s16", "mono")
    frame.sample_rate = sample_rate
    return frame


def _filters(source_rate: int, sample_rate: int, speed: float) -> av.filter.Graph:
    # One `atempo` reaches down to 0.5, and above 2 it skips samples instead of blending them.
    tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    stages = [("atempo", str(tempo)) for tempo in tempos]
    if stages:  # `atempo` holds back up to a whole input frame, so it is given short ones
        stages.insert(0, ("asetnsamples", str(source_rate // 50)))
    stages.append(("aformat", f"sample_fmts=s16:sample_rates={sample_rate}"))
    graph = av.filter.Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_abuffer(
            sample_rate=source_rate, format="s16", layout="mono", time_base=Fraction(1, source_rate)
        ),
        *(graph.add(*stage) for stage in stages),
        graph.add("abuffersink"),
    ).configure()
    return graph
