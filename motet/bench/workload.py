"""The bodies of the load test's requests."""

import base64
import io
import json
import random
import wave
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from motet.bench.levels import Clone
from motet.bench.texts import TimedText, lines

CLIP_RATE = 24_000
CLIP_SAMPLES = 108_000  # 4.5 s
_RECORDING_SAMPLES = 60 * CLIP_RATE


@dataclass(frozen=True, slots=True)
class Workload:
    """What is sent, and how the answer is heard."""

    fields: Mapping[str, object] = field(default_factory=dict)
    """Added to every body. None takes a field out."""
    frame_rate: float | None = None
    """The model's frames a second. If given, each line's duration is forced."""
    extra_steps: int = 0
    """The steps that a cut generation takes beyond its frames."""
    discard: float = 0.0
    """Seconds at the start of each stream that count as never sent."""
    sample_rate: int = 24_000
    """Assumed only of a response that states none."""

    def body(self, line: TimedText, clone: Clone | None) -> bytes:
        body: dict[str, object] = {
            "model": "tts-1",
            "input": line.text,
            "voice": "default",
            "response_format": "pcm",
            "stream": True,
        }
        if self.frame_rate:
            frames = round((line.seconds + self.discard) * self.frame_rate)
            body |= {"raw": True, "max_new_tokens": frames + self.extra_steps}
        # Not seeded: a second run on the same server must not find its clips in a cache.
        take = random.randrange(1, _takes()) if clone == "fresh" else 0
        if clone:
            body["ref_text"] = lines()[take % len(lines())].text
        body |= self.fields
        text = json.dumps({key: value for key, value in body.items() if value is not None})
        if clone:  # Spliced in: encoding 288 kB of JSON for each request would slow the client.
            return b'{"ref_audio": "%b", %b' % (_clip_uri(take), text[1:].encode())
        return text.encode()


def _takes() -> int:
    return (_RECORDING_SAMPLES - CLIP_SAMPLES) // 3


def _clip_uri(take: int) -> bytes:
    """A WAV cut from a long recording, so that each take has other codes from its first frame.

    Three samples are eight characters of base64, so the cut needs no encoding.
    """
    header, samples = recording()
    cut = samples[take * 8 : (take + CLIP_SAMPLES // 3) * 8]
    return b"data:audio/wav;base64," + header + cut


@cache
def recording() -> tuple[bytes, bytes]:
    """In base64: a clip's header, and a minute of a voice-like hum whose pitch wanders."""
    rng = np.random.default_rng(0)

    def wander(low: float, high: float) -> np.ndarray:
        knots = np.linspace(0, _RECORDING_SAMPLES, 360)
        return np.interp(np.arange(_RECORDING_SAMPLES), knots, rng.uniform(low, high, len(knots)))

    phase = np.cumsum(wander(90, 240)) / CLIP_RATE
    pcm = (wander(2000, 12_000) * (2 * (phase % 1) - 1)).astype("<i2").tobytes()

    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, CLIP_RATE, 0, "NONE", ""))
        clip.writeframes(bytes(2 * (2 + CLIP_SAMPLES)))
    # The 44 bytes of header take two silent samples with them, to end on a base64 boundary.
    return base64.b64encode(file.getvalue()[:48]), base64.b64encode(pcm)
