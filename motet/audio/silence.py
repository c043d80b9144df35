"""Finds silence in a stream: the lead-in to drop, and the stretch that means speech is over."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from motet.models.prompt import Samples

THRESHOLD_DBFS = -50.0
WINDOW_SECONDS = 0.01
KEPT_LEAD_SECONDS = 0.02
"""This much is kept before the first sound, since a soft consonant begins below the threshold."""
PAUSE_SECONDS = 1.0
"""Silence up to this long is sent as it comes. More is held until speech follows it."""
DEAD_SECONDS = 3.0

_THRESHOLD_POWER = 10 ** (THRESHOLD_DBFS / 10)


def loud_windows(samples: Samples, window: int, full_scale: float = 1.0) -> NDArray[np.intp]:
    """Return the indexes of the windows of `window` samples that are above the threshold."""
    if spare := -len(samples) % window:
        samples = np.pad(samples, (0, spare))
    windows = samples.reshape(-1, window)
    energy: Samples = np.vecdot(windows, windows)
    return (energy > _THRESHOLD_POWER * window * full_scale**2).nonzero()[0]


@cache
def _window(rate: int, hop: int) -> int:
    """Return a window size that divides a frame, so that the size of chunks changes nothing."""
    return max(size for size in range(1, round(rate * WINDOW_SECONDS) + 1) if hop % size == 0)


class SilenceGate:
    """Passes on a generation's PCM without its opening silence. A long silence makes it `dead`.

    `pauses` are the seconds of silence that the text asks for. Positions and lengths are in bytes.
    """

    def __init__(self, rate: int, hop: int, pauses: float = 0.0, trim: bool = True) -> None:
        self.dead = False
        self.position = 0
        """How many bytes have been examined."""
        self.trimmed = 0
        self._window = _window(rate, hop)
        self._kept_lead = 2 * round(rate * KEPT_LEAD_SECONDS)
        self._pause = 2 * round(rate * (PAUSE_SECONDS + pauses))
        self._dead = 2 * round(rate * (DEAD_SECONDS + pauses))
        self._clearly_loud = 2 * _THRESHOLD_POWER * self._window * 32768**2
        self._trimming = trim
        self._sound_end = 0
        self._held = b""  # ends at `position`

    @property
    def sounded(self) -> int:
        """The length from the end of the trimmed lead-in to the end of the last sound."""
        return max(0, self._sound_end - self.trimmed)

    def push(self, pcm: bytes) -> bytes:
        """Take the next chunk, and return what may be sent now."""
        end = self.position + len(pcm)
        flowing = not (self._trimming or self._held) and end - self._sound_end < self._dead
        if flowing and self._ends_loud(pcm):  # most chunks: nothing before their end can matter
            self.position = self._sound_end = end
            return pcm
        onset = self._judge(pcm)
        held = self._held + pcm
        start = self.position - len(held)
        if self.dead:
            self.position = self._sound_end + self._dead
            held = held[: self.position - start]
        if self._trimming:
            keep_from = max(start, (self.position if onset is None else onset) - self._kept_lead)
            held, start = held[keep_from - start :], keep_from
            self.trimmed, self._trimming = start, onset is None
        free = 0 if self._trimming else max(0, self._sound_end + self._pause - start)
        self._held = held[free:]
        return held[:free]

    def finish(self, stopped: bool) -> bytes:
        """Return the held silence, unless a guard `stopped` the speech after its first sound."""
        return b"" if stopped and not self._trimming else self._held

    def _ends_loud(self, pcm: bytes) -> bool:
        last = np.frombuffer(pcm[-2 * self._window :], np.int16).astype(np.float32)
        return float(last.dot(last)) > self._clearly_loud

    def _judge(self, pcm: bytes) -> int | None:
        """Move past the chunk, and return the position of its first sound."""
        start, step = self.position, 2 * self._window
        self.position += len(pcm)
        samples = np.frombuffer(pcm, np.int16).astype(np.float32)
        loud = loud_windows(samples, self._window, 32768)
        if self.position - self._sound_end >= self._dead:  # only then can it hold a fatal gap
            starts = start + loud * step
            gaps = starts - np.append(self._sound_end, starts + step)[:-1]
            if (fatal := gaps >= self._dead).any():
                loud = loud[: fatal.argmax()]
        if len(loud):
            self._sound_end = min(self.position, start + (int(loud[-1]) + 1) * step)
        self.dead = self.position - self._sound_end >= self._dead
        return start + int(loud[0]) * step if len(loud) else None
