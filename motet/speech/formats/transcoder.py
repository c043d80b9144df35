"""Tempo, rate, codec and container, by PyAV. Every call blocks, so it belongs on a thread."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

import av
import av.filter
import numpy as np

from motet.speech.formats.catalog import Format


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
        self.samples = 0
        """Given to the codec so far, at the output's rate."""
        self._source_rate = source_rate
        self._source_samples = 0
        self._filters = _filters(source_rate, sample_rate, speed)
        self._pipe = _Pipe()
        recipe = _RECIPES[format]
        options = {"flush_packets": "1", "fflags": "bitexact", **recipe.container_options}
        self._container = av.open(self._pipe, "w", recipe.container, container_options=options)
        stream = self._container.add_stream(
            recipe.codec, sample_rate, recipe.codec_options, layout="mono"
        )
        assert isinstance(stream, av.AudioStream)
        stream.format = av.AudioFormat(recipe.sample_format)
        stream.bit_rate = min(recipe.bit_rate, 4 * sample_rate)
        self._stream = stream

    def encode(self, pcm: bytes) -> bytes:
        samples = np.frombuffer(pcm, np.int16)[None]  # [channels, samples]
        frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        frame.sample_rate = self._source_rate
        frame.pts = self._source_samples
        self._source_samples += frame.samples
        self._mux(frame)
        return self._pipe.take()

    def finish(self) -> bytes:
        self._mux(None)
        self._container.start_encoding()
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._pipe.take()

    def _mux(self, source: av.AudioFrame | None) -> None:
        for frame in self._filter(source):
            frame.pts, frame.time_base = self.samples, Fraction(1, frame.sample_rate)
            self.samples += frame.samples
            if packets := self._stream.encode(frame):  # an empty `mux` would send a bare header
                self._container.mux(packets)

    def _filter(self, source: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
        self._filters.push(source)
        while True:
            try:
                frame = self._filters.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            assert isinstance(frame, av.AudioFrame)
            yield frame


def _filters(source_rate: int, sample_rate: int, speed: float) -> av.filter.Graph:
    # One `atempo` reaches down to 0.5, and above 2 it skips samples instead of blending them.
    tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(
            sample_rate=source_rate, format="s16", layout="mono", time_base=Fraction(1, source_rate)
        ),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("aformat", f"sample_fmts=s16:sample_rates={sample_rate}"),
        graph.add("abuffersink"),
    ).configure()
    return graph
