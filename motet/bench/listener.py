"""Hears one response as a player with no buffer would. It is told the time and reads no clock."""

import io
import re
import wave
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

AUDIBLE_DBFS = -45.0
_AUDIBLE_POWER = (32768 * 10 ** (AUDIBLE_DBFS / 20)) ** 2
_BLOCKS_A_SECOND = 100  # Sound is two loud windows of two blocks each, one block apart.
_LONGEST_HEADER = 65_536
_NOT_PCM = re.compile(r"text/|json|mpeg|mp3|ogg|opus|aac|flac|pcm[ua]")


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are seconds after `due`, its scheduled arrival."""

    due: float
    sent: float = 0.0
    first_byte: float | None = None
    """Of samples: a container's header does not count."""
    first_audio: float | None = None
    """When the first audible sample is played."""
    ended: float = 0.0
    failure: str | None = None
    """An HTTP status, or one of `connect`, `broken`, `timeout`, `not_pcm` and `silent`."""
    detail: str = ""
    audio_seconds: float = 0.0
    audio_in_window: float = 0.0
    longest_gap: float = 0.0
    """Any value above zero is an underrun."""


class Listener:
    def __init__(
        self, due: float, window: tuple[float, float], discard: float, sample_rate: int
    ) -> None:
        self.outcome = Outcome(due)
        self._window = window
        self._discard = discard
        self._rate = sample_rate
        self._channels = 1
        self._opening: bytes | None = b""  # Held until it is known where the samples start.
        self._bytes_to_discard = 0
        self._runs_dry: float | None = None
        self._unjudged = b""  # Samples that may yet turn out to begin the first sound.

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        """`headers` has its names in lower case."""
        content_type = headers.get("content-type", "")
        if status != 200:
            self.fail(str(status))
        elif _NOT_PCM.search(content_type):
            self.fail("not_pcm", content_type)
        stated = (
            f"rate={headers.get('x-sample-rate')} channels={headers.get('x-channels')} "
            f"{content_type}"
        )
        if rate := re.search(r"rate=([1-9]\d{3,})", stated):
            self._rate = int(rate[1])
        if channels := re.search(r"channels=([1-9])", stated):
            self._channels = int(channels[1])

    def on_body(self, data: bytes, now: float) -> None:
        outcome = self.outcome
        if outcome.failure:
            if outcome.failure.isdigit() and not outcome.detail:
                outcome.detail = data[:300].decode(errors="replace")
            return
        if self._opening is not None:
            data = self._past_header(self._opening + data)
        if data and outcome.first_byte is None:
            outcome.first_byte = now - outcome.due
            self._bytes_to_discard = round(self._discard * self._rate) * 2 * self._channels
        if self._bytes_to_discard:
            dropped = min(self._bytes_to_discard, len(data))
            self._bytes_to_discard -= dropped
            data = data[dropped:]
        if data:
            self._play(data, now)

    def on_end(self, now: float) -> Outcome:
        self.outcome.ended = now - self.outcome.due
        if self.outcome.first_audio is None:
            self.fail("silent", f"nothing reached {AUDIBLE_DBFS:g} dBFS")
        return self.outcome

    def fail(self, failure: str, detail: str = "") -> None:
        if self.outcome.failure is None:
            self.outcome.failure, self.outcome.detail = failure, detail

    def _past_header(self, opening: bytes) -> bytes:
        self._opening = opening
        if not b"RIFF".startswith(opening[:4]):
            self._opening = None
            return opening
        file = io.BytesIO(b"RIFF\xff\xff\xff\xff" + opening[8:])  # A stream's size means nothing.
        try:
            with wave.open(file) as header:
                self._channels, width, self._rate = header.getparams()[:3]
        except (EOFError, wave.Error) as error:
            if len(opening) > _LONGEST_HEADER:
                self.fail("not_pcm", str(error))
            return b""
        if width != 2:
            self.fail("not_pcm", f"{8 * width}-bit WAV")
            return b""
        self._opening = None
        return opening[file.tell() :]

    def _play(self, pcm: bytes, now: float) -> None:
        outcome = self.outcome
        seconds = len(pcm) / (2 * self._channels * self._rate)
        outcome.audio_seconds += seconds
        if self._window[0] <= now < self._window[1]:
            outcome.audio_in_window += seconds
        runs_dry = now if self._runs_dry is None else self._runs_dry
        outcome.longest_gap = max(outcome.longest_gap, now - runs_dry)
        self._runs_dry = max(now, runs_dry) + seconds
        if outcome.first_audio is None and (sounding := self._sounding(pcm)) is not None:
            outcome.first_audio = self._runs_dry - sounding - outcome.due

    def _sounding(self, pcm: bytes) -> float | None:
        """The seconds from the first sound to the end of `pcm`, if there has been one."""
        pcm = self._unjudged + pcm
        block = self._rate // _BLOCKS_A_SECOND * self._channels
        blocks = len(pcm) // (2 * block)
        samples = np.frombuffer(pcm, "<i2", blocks * block).astype(np.float32)
        power = np.square(samples).reshape(blocks, block).mean(axis=1)
        loud = (power[:-1] + power[1:]) / 2 >= _AUDIBLE_POWER
        (onsets,) = np.nonzero(loud[:-1] & loud[1:])
        if len(onsets) == 0:
            self._unjudged = pcm[max(blocks - 2, 0) * 2 * block :]
            return None
        return (len(pcm) / 2 - int(onsets[0]) * block) / (self._channels * self._rate)
