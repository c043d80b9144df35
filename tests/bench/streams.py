"""Encoded audio for the load test's tests, made by FFmpeg without any of motet's code."""

import functools
import io

import av
import numpy as np

CODECS = {
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0", "write_xing": "0"}),
    "mp3 file": ("mp3", "libmp3lame", {}),  # with an ID3 tag and a Xing frame
    "aac": ("adts", "aac", {}),
    "opus": ("ogg", "libopus", {"page_duration": "20000"}),
    "flac": ("flac", "flac", {}),
    "mulaw": ("mulaw", "pcm_mulaw", {}),
}


@functools.cache
def encoded(format, rate, seconds, silence=0.0):
    """Noise, after `silence` seconds. It lasts `seconds` in all."""
    samples = np.random.default_rng(0).normal(0, 6000, round(seconds * rate)).astype("<i2")
    samples[: round(silence * rate)] = 0
    container_name, codec, options = CODECS[format]
    file = io.BytesIO()
    with av.open(file, "w", container_name, container_options=options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        if format != "mulaw":
            stream.bit_rate = min(64_000, 4 * rate)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def decoded(data):
    """Return the samples that a decoder gives, and their rate."""
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate
