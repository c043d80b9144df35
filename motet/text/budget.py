"""Limits what a short text can ask for. Silence and pronunciations cost its sender nothing, but
they must be spoken and encoded, and a whole file holds them in memory.
"""

from dataclasses import dataclass

from motet.errors import RequestError

MAX_PAUSE_SECONDS = 1800
"""The most silence in each 20,000 characters."""
MAX_GROWTH = 5
"""How many times longer pronunciations may make a text, beyond a first 20,000 characters."""

_CHARACTERS = 20_000


@dataclass(slots=True)
class Budget:
    written: int = 0
    cleaned: int = 0
    pause_seconds: float = 0.0

    def count_text(self, written: int, cleaned: int) -> None:
        self.written += written
        self.cleaned += cleaned
        if self.cleaned > MAX_GROWTH * self.written + _CHARACTERS:
            message = (
                f"The pronunciations make the text over {MAX_GROWTH} times as long. Shorten them."
            )
            raise RequestError("input_too_long", message, "pronunciations")

    def count_pause(self, seconds: float) -> None:
        self.pause_seconds += seconds
        if self.pause_seconds > MAX_PAUSE_SECONDS * max(1, self.written / _CHARACTERS):
            message = (
                f"The text has over {MAX_PAUSE_SECONDS // 60} minutes of pauses. Send it in parts."
            )
            raise RequestError("input_too_long", message, "input")
