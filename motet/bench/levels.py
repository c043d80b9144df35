"""Load levels and how they are written: `r10`, `c64:2:8`, `r5@fresh`, `r900+r10`."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from motet.errors import MotetError

Clone: TypeAlias = Literal["cached", "fresh"]

_NUMBER = r"\d+(?:\.\d+)?"
_LEVEL = re.compile(
    rf"(?:r(?P<rate>{_NUMBER})|c(?P<clients>\d+))"
    r"(?:@(?P<clone>cached|fresh))?"
    rf"(?::(?P<warmup>{_NUMBER}):(?P<window>{_NUMBER}))?"
)


@dataclass(frozen=True, slots=True)
class Level:
    """One steady load: Poisson arrivals at `rate` a second, or `clients` sending back to back."""

    rate: float
    clients: int
    warmup: float
    """Seconds of load before the window. Requests that arrive in them are not reported."""
    window: float
    clone: Clone | None = None

    @property
    def seconds(self) -> float:
        return self.warmup + self.window

    @property
    def name(self) -> str:
        load = f"r{self.rate:g}" if self.rate else f"c{self.clients}"
        return f"{load}@{self.clone}" if self.clone else load

    def arrivals(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """Seconds from the start: a Poisson process, given that it makes its expected count.

        Fixing the count means that even a short window offers the load that it is named for.
        """
        warm = rng.uniform(0, self.warmup, round(self.rate * self.warmup))
        measured = rng.uniform(self.warmup, self.seconds, round(self.rate * self.window))
        return np.sort(np.concatenate([warm, measured]))


Chain: TypeAlias = tuple[Level, ...]
"""Levels that follow each other at once. Only between chains do running streams get to finish."""


def parse_levels(text: str, warmup: float = 5.0, window: float = 30.0) -> list[Chain]:
    """Read chains separated by commas. `warmup` and `window` serve levels that give none."""
    return [
        tuple(_parse_level(level.strip(), warmup, window) for level in chain.split("+"))
        for chain in text.split(",")
    ]


def _parse_level(text: str, warmup: float, window: float) -> Level:
    match = _LEVEL.fullmatch(text)
    if match is None:
        raise MotetError(
            f"{text!r} is not a load level. Write r10 for 10 requests a second or c64 for 64 "
            "clients, then @cached or @fresh to clone, then :WARMUP:WINDOW in seconds."
        )
    level = Level(
        rate=float(match["rate"] or 0),
        clients=int(match["clients"] or 0),
        warmup=float(match["warmup"] or warmup),
        window=float(match["window"] or window),
        clone=cast(Clone | None, match["clone"]),
    )
    if round(level.rate * level.window) == 0 and level.clients * level.window == 0:
        raise MotetError(f"The level {text!r} would send no request inside its window.")
    return level
