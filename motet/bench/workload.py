"""What the load test's requests ask for, whichever transport carries them."""

import base64
import io
import json
import random
import statistics
import wave
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from motet.audio.formats import FORMATS
from motet.bench.kinds import Kind
from motet.bench.texts import TimedText, lines
from motet.errors import MotetError

CLIP_RATE = 24_000
CLIP_SAMPLES = 108_000  # 4.5 s
_RECORDING_SAMPLES = 60 * CLIP_RATE
_CLIP_PLACEHOLDER = "<the clip>"


@dataclass(frozen=True, slots=True)
class Request:
    kind: Kind
    sentences: list[str]
    fields: dict[str, Any]
    """The fields of OpenAI's speech route, without the text."""
    take: int | None
    """Which clip stands for `ref_audio`."""
    forced_seconds: float | None
    """How much audio should be heard, if the length is forced."""

    @property
    def format(self) -> str:
        return str(self.fields.get("response_format", "pcm"))

    def encode(self, message: Mapping[str, object]) -> bytes:
        """Return JSON. The clip is spliced in, since encoding its 288 kB would slow the client."""
        text = json.dumps(message).encode()
        if self.take is None:
            return text
        return text.replace(_CLIP_PLACEHOLDER.encode(), _clip_uri(self.take), 1)


@dataclass(frozen=True, slots=True)
class Workload:
    """What every request has in common, and how its answer is heard."""

    fields: Mapping[str, object] = field(default_factory=dict)
    """These fields are added to every request. A value of None removes a field."""
    frame_rate: float | None = None
    """The model's frames a second. If given, each text's duration is forced."""
    extra_steps: int = 0
    """The steps that a `raw` generation takes beyond its frames."""
    discard: float = 0.0
    """Seconds at the start of the model's audio that count as never sent."""
    sample_rate: int = 24_000
    """This rate is assumed if neither the request nor the response states one."""
    raw: bool = True
    """Force one sentence's length with `raw`, which skips the text stage and the guards."""
    spare_frames: int = 0
    """How many more frames a segment gets than `frames_per_character` asks for."""

    def request(self, kind: Kind, script: Iterator[TimedText]) -> Request:
        """Make a request of this kind from the next sentences of `script`."""
        sentences = _take_sentences(kind, script)
        fields: dict[str, Any] = {"model": "tts-1", "voice": "default", "response_format": "pcm"}
        if kind.transport in ("http", "sse", "file"):
            fields["stream"] = kind.has_listener
        if kind.transport == "sse":
            fields["stream_format"] = "sse"
        length_fields, seconds = self._force_length(kind, sentences)
        fields |= length_fields
        take = None
        if kind.clone:
            # Not seeded: a second run on the same server must not find its clips in a cache.
            take = random.randrange(1, _takes()) if kind.clone == "fresh" else 0
            fields["ref_audio"] = _CLIP_PLACEHOLDER
            fields["ref_text"] = lines()[take % len(lines())].text
        fields |= {**self.fields, **dict(kind.fields)}
        fields = {name: value for name, value in fields.items() if value is not None}
        _check(fields)
        if seconds:
            seconds /= fields.get("speed", 1)
        return Request(kind, [each.text for each in sentences], fields, take, seconds)

    def _force_length(
        self, kind: Kind, sentences: list[TimedText]
    ) -> tuple[dict[str, Any], float | None]:
        """Return the fields that fix the length, and the seconds of audio that they ask for."""
        if not self.frame_rate:
            return {"raw": True} if kind.raw else {}, None
        if (self.raw or kind.raw) and len(sentences) == 1:  # `raw` makes only one generation
            seconds = sentences[0].seconds
            steps = round((seconds + self.discard) * self.frame_rate) + self.extra_steps
            return {"raw": True, "max_new_tokens": steps}, seconds
        # One pace for all texts, so that a socket is configured once. The mean length is the same.
        correction = self.discard - self.spare_frames / self.frame_rate
        pace = _seconds_a_character(correction)
        seconds = pace * sum(len(each.text) for each in sentences) - correction
        return {"frames_per_character": round(pace * self.frame_rate, 4)}, seconds


def _check(fields: Mapping[str, object]) -> None:
    """Check the fields that the client itself needs in order to measure the audio."""
    if fields.get("response_format", "pcm") not in FORMATS:
        raise MotetError(f"'response_format' must be one of {', '.join(FORMATS)}.")
    for name in ("speed", "sample_rate"):
        if not isinstance(value := fields.get(name, 1), int | float) or value <= 0:
            raise MotetError(f"'{name}' must be a number above zero.")


def _take_sentences(kind: Kind, script: Iterator[TimedText]) -> list[TimedText]:
    if kind.characters is None:
        return [next(script) for _ in range(kind.sentences)]
    sentences = [next(script)]
    characters = len(sentences[0].text)
    for sentence in script:
        characters += 1 + len(sentence.text)
        if characters > kind.characters:
            break
        sentences.append(sentence)
    return sentences


@cache
def _seconds_a_character(correction: float) -> float:
    seconds = statistics.fmean(line.seconds for line in lines()) + correction
    return seconds / statistics.fmean(len(line.text) for line in lines())


def _takes() -> int:
    return (_RECORDING_SAMPLES - CLIP_SAMPLES) // 3


def _clip_uri(take: int) -> bytes:
    """Cut a WAV from a long recording, so that each take has other codes from its first frame.

    Three samples are eight characters of base64, so the cut needs no encoding.
    """
    header, samples = recording()
    cut = samples[take * 8 : (take + CLIP_SAMPLES // 3) * 8]
    return b"data:audio/wav;base64," + header + cut


@cache
def recording() -> tuple[bytes, bytes]:
    """Return, in base64, a clip's header and a minute of a hum whose pitch moves like a voice's."""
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
