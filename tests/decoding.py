"""What a player makes of a response."""

import io

import av
import numpy as np

PADDING = {"mp3": 2 * 1152 + 1105, "aac": 2 * 1024}
"""The most samples that a codec adds."""

_HEADERLESS = {"pcm": "s16le", "mulaw": "mulaw", "alaw": "alaw"}


def decode(data, format, rate=24000):
    """Float samples and their rate. `rate` is used only where there is no header."""
    options = {"sample_rate": str(rate)} if format in _HEADERLESS else {}
    demuxer = (_HEADERLESS | {"opus": "ogg"}).get(format, format)
    with av.open(io.BytesIO(data), format=demuxer, options=options) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples / (32768 if samples.dtype == np.int16 else 1), frames[0].sample_rate


def pitch(samples, rate):
    """The strongest frequency."""
    return np.abs(np.fft.rfft(samples, 4 * rate)).argmax() / 4
