"""Hears one response as a player with no buffer would. It is told the time and reads no clock."""

import binascii
from dataclasses import dataclass

from motet.bench.meters import AUDIBLE_DBFS, METERS, Meter, PcmMeter, WrongFormatError

REFUSED = "503"


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are seconds after `due`, its scheduled arrival."""

    due: float
    sent: float = 0.0
    first_byte: float | None = None
    """When the first sample arrived. A container's header does not count."""
    first_audio: float | None = None
    """When the first audible sample was played."""
    ended: float = 0.0
    failure: str | None = None
    """An HTTP status, a socket's error code, or a word such as `connect`, `broken` or `silent`."""
    detail: str = ""
    cut: bool = False
    """The load ended first, and the client hung up."""
    forced_seconds: float | None = None
    """The length of audio that the request asked for."""
    audio_seconds: float = 0.0
    audio_in_window: float = 0.0
    longest_gap: float = 0.0
    """Any value above zero is an underrun."""
    first_gap_at: float | None = None
    """How many seconds of audio had been played before the first gap."""


class Listener:
    """Plays one response. `rate` is assumed until the server states a sample rate."""

    _meter: Meter

    def __init__(
        self, due: float, window: tuple[float, float], discard: float, format: str, rate: int
    ) -> None:
        self.outcome = Outcome(due)
        self.format = format
        self._window = window
        self._discard = discard
        self._rate = rate
        self._runs_dry: float | None = None
        self.on_start()

    def on_start(self, rate: int | None = None, channels: int = 1) -> None:
        """An audio stream begins. The stream socket sends one for each sentence."""
        discard = 0.0 if self.outcome.audio_seconds else self._discard
        self._meter = METERS[self.format](discard, rate or self._rate, channels)
        self._played = 0.0  # seconds of this meter's audio

    def on_audio(self, data: bytes, now: float) -> None:
        if self.outcome.failure:
            return
        try:
            self._meter.feed(data)
        except WrongFormatError as error:
            self.fail(f"not_{self.format}", str(error))
        else:
            self._play(now)

    def on_base64(self, text: str, now: float) -> None:
        if isinstance(self._meter, PcmMeter) and self._meter.onset is not None:
            self._meter.count(len(text) * 3 // 4 - text.count("=", -2))  # saves decoding it
            self._play(now)
        else:
            self.on_audio(binascii.a2b_base64(text), now)

    def on_error(self, code: str, detail: str) -> None:
        """The server reported an error inside the stream or socket."""
        refused = code in ("overloaded", REFUSED) and self.outcome.first_byte is None
        self.fail(REFUSED if refused else "broken" if code == REFUSED else code, detail)

    def on_end(self, now: float) -> Outcome:
        self.outcome.ended = now - self.outcome.due
        if self.outcome.first_audio is None:
            self.fail("silent", f"nothing reached {AUDIBLE_DBFS:g} dBFS")
        return self.outcome

    def on_cut(self, now: float) -> None:
        """The client hangs up. A player that is waiting for more audio has had an underrun."""
        self.outcome.ended, self.outcome.cut = now - self.outcome.due, True
        self._note_gap(now)

    def fail(self, failure: str, detail: str = "") -> None:
        if self.outcome.failure is None:
            self.outcome.failure, self.outcome.detail = failure, detail

    def _play(self, now: float) -> None:
        """Give the player the audio that the meter has counted since the last call."""
        outcome, meter = self.outcome, self._meter
        if outcome.first_byte is None and meter.samples:
            outcome.first_byte = now - outcome.due
        total = meter.seconds
        seconds, self._played = total - self._played, total
        if seconds <= 0:
            return
        self._note_gap(now)
        self._runs_dry = max(now, self._runs_dry or now) + seconds
        outcome.audio_seconds += seconds
        if self._window[0] <= now < self._window[1]:
            outcome.audio_in_window += seconds
        if outcome.first_audio is None and meter.onset is not None:
            outcome.first_audio = self._runs_dry - (total - meter.onset) - outcome.due

    def _note_gap(self, now: float) -> None:
        outcome = self.outcome
        if self._runs_dry is not None and now > self._runs_dry:
            outcome.longest_gap = max(outcome.longest_gap, now - self._runs_dry)
            if outcome.first_gap_at is None:
                outcome.first_gap_at = outcome.audio_seconds
