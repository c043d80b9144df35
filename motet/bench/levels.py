"""Load levels and how they are written: `r10`, `c64@mp3:2:8`, `r10/c40@file`, `r900+r10`."""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from motet.bench.kinds import Kind, parse_kind
from motet.errors import MotetError

_NUMBER = r"\d+(?:\.\d+)?"
_LEVEL = re.compile(rf"(?:r(?P<rate>{_NUMBER})|c(?P<clients>\d+))(?P<traits>@[^:]*)?")
_TIMES = re.compile(rf":(?P<warmup>{_NUMBER}):(?P<window>{_NUMBER})$")


@dataclass(frozen=True, slots=True)
class Level:
    """One steady load: Poisson arrivals at `rate` a second, or `clients` sending back to back."""

    rate: float
    clients: int
    warmup: float
    """Seconds of load before the window. Requests that arrive in them are not reported."""
    window: float
    kind: Kind = field(default_factory=Kind)

    @property
    def seconds(self) -> float:
        return self.warmup + self.window

    @property
    def name(self) -> str:
        return (f"r{self.rate:g}" if self.rate else f"c{self.clients}") + self.kind.name

    def client_starts(self) -> NDArray[np.float64]:
        """Give the second at which each client of a closed loop sends its first request.

        Listeners to long texts are spread over the warm-up. Had they begun together, their contexts
        would grow together, and the throughput would depend on where the window falls.
        """
        is_long = self.kind.has_listener and (self.kind.characters or self.kind.sentences > 1)
        return np.linspace(0, self.warmup if is_long else 0, self.clients, endpoint=False)

    def arrivals(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """Draw the seconds at which requests arrive: a Poisson process with its expected count.

        Fixing the count means that even a short window offers the load that it is named for.
        """
        warm = rng.uniform(0, self.warmup, round(self.rate * self.warmup))
        measured = rng.uniform(self.warmup, self.seconds, round(self.rate * self.window))
        return np.sort(np.concatenate([warm, measured]))


Mix: TypeAlias = tuple[Level, ...]
"""Levels that run at the same time, with one warm-up and one window. Most mixes have one level."""

Chain: TypeAlias = tuple[Mix, ...]
"""Mixes that follow each other at once. Only between chains do running streams get to finish."""


def parse_levels(text: str, warmup: float = 5.0, window: float = 30.0) -> list[Chain]:
    """Read chains separated by commas. `warmup` and `window` serve levels that give none."""
    return [
        tuple(_parse_mix(mix.strip(), warmup, window) for mix in chain.split("+"))
        for chain in text.split(",")
    ]


def chain_name(chain: Chain) -> str:
    return "+".join("/".join(level.name for level in mix) for mix in chain)


def _parse_mix(text: str, warmup: float, window: float) -> Mix:
    if times := _TIMES.search(text):
        text, warmup, window = text[: times.start()], float(times["warmup"]), float(times["window"])
    return tuple(_parse_level(level.strip(), warmup, window) for level in text.split("/"))


def _parse_level(text: str, warmup: float, window: float) -> Level:
    match = _LEVEL.fullmatch(text)
    if match is None:
        raise MotetError(
            f"{text!r} is not a load level. Write r10 for 10 requests a second or c64 for 64 "
            "clients, then any traits, such as @mp3. Levels that run together are joined by /, "
            "and :WARMUP:WINDOW in seconds comes last."
        )
    rate, clients = float(match["rate"] or 0), int(match["clients"] or 0)
    if round(rate * window) == 0 and clients * window == 0:
        raise MotetError(f"The level {text!r} would send no request inside its window.")
    return Level(rate, clients, warmup, window, parse_kind(match["traits"] or ""))
