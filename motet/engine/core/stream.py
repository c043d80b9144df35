"""A job from its arrival to its last sample, as plain data."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from motet.engine.messages import Job
from motet.kernels.rows import MAX_CHUNK
from motet.models.prompt import Ids

UNHURRIED_SECONDS = 10.0


@dataclass(frozen=True)
class FrameSpec:
    """What the engine must know of a model's frames."""

    codebooks: int
    hop: int
    sample_rate: int
    lag: int = 0
    """See `Codec.lag`."""
    delay_steps: int = 0
    silent_frames: int = 0
    """For these two, see `Capabilities`."""

    @cached_property
    def frame_seconds(self) -> float:
        return self.hop / self.sample_rate

    @cached_property
    def flush_frames(self) -> int:
        return math.ceil(self.lag / self.hop)

    @cached_property
    def opening_steps(self) -> int:
        """Until a stream is heard."""
        return self.delay_steps + self.flush_frames + self.silent_frames + 1


@dataclass(eq=False, slots=True)
class Stream:
    id: int
    job: Job
    spec: FrameSpec
    arrived: float
    max_steps: int

    # The scheduler's part.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """Of the prompt's full pages."""
    filled: int = 0
    """Positions in the KV cache, once the steps in flight have run."""
    launched: int = 0
    settled: int = 0
    """Steps whose result has come back. It lags `launched` by one while the next step runs."""
    admitted_at: float = 0.0
    served_at: float = 0.0
    paused: bool = False
    express: bool = False
    """Until it is heard, streams with audio in hand sit out, so that its steps are short."""
    ending: Literal["stop", "length"] | None = None
    """Set when the model's part is over."""
    gone: bool = False
    """Finished, failed or cancelled: results still in flight are dropped."""
    rows: bytearray = field(default_factory=bytearray)
    """What each settled step produced, int32: all that a replay needs."""

    # The vocoder's part. Frames are counted from the primer's first.
    codes: bytearray = field(default_factory=bytearray)
    frames: int = 0
    decoded: int = 0
    """Frames handed to the codec."""
    alone: bool = True
    """It has had no neighbour, who might have left it with too little in hand to wait."""

    prompt_length: int = field(init=False)
    feed: list[int] = field(init=False)
    live: bool = field(init=False)
    starts_at: float | None = field(init=False)
    primer_frames: int = field(init=False)
    hidden_frames: int = field(init=False)
    """Leading frames that are decoded and not heard."""
    quiet_frames: int = field(init=False)
    """Those, and the codec's look-ahead: the frame after them brings the first whole hop."""
    pace: float = field(init=False)
    """Seconds that a frame lasts for this listener."""

    def __post_init__(self) -> None:
        prompt = self.job.prompt
        self.prompt_length = len(prompt.rows)
        self.feed, self.live, self.starts_at = list(prompt.feed), prompt.live, self.job.starts_at
        if prompt.primer is not None:
            self.codes += prompt.primer.astype(np.int32).tobytes()
            self.frames = len(prompt.primer)
        self.primer_frames = self.frames
        self.hidden_frames = self.frames + prompt.unheard
        self.quiet_frames = self.hidden_frames + self.spec.flush_frames
        self.pace = self.spec.frame_seconds / self.job.speed

    @property
    def positions(self) -> int:
        """That the KV cache must hold for its next draw."""
        return self.prompt_length + self.launched

    @property
    def stalled(self) -> bool:
        """It waits for its client: to read, or to send more text."""
        return self.paused or (self.live and self.launched > len(self.feed))

    @property
    def runnable(self) -> bool:
        backlog = self.frames - max(self.decoded, self.primer_frames)
        return (
            not self.ending
            and self.launched < self.max_steps
            and backlog <= 2 * MAX_CHUNK
            and not self.stalled
        )

    def deadline(self, frames: int) -> float | None:
        """When the listener runs dry after so many frames. None before its playback begins."""
        if self.starts_at is None:
            return None
        return self.starts_at + max(0, frames - self.quiet_frames) * self.pace

    def slack(self, frames: int, now: float) -> float:
        """The time in hand after so many frames, by which work is cut to size.

        It is never less than a frame's: smaller work would cost all streams more than it gave to
        this one, which may only be late because its silent lead-in was trimmed.
        """
        deadline = self.deadline(frames)
        if deadline is None:
            return self.pace if self.launched else UNHURRIED_SECONDS
        return max(deadline - now, self.pace)

    def fed_id(self, step: int) -> int:
        """Column 0 of the row that `step` takes in."""
        return self.feed[min(step, len(self.feed)) - 1]

    def inputs(self, start: int, end: int) -> Ids:
        """The rows at these positions: the prompt's, and after a preemption the generated ones."""
        prompt = self.job.prompt.rows
        if end <= len(prompt):
            return prompt[start:end]
        first, last = max(0, start - len(prompt)), end - len(prompt)
        size = prompt.shape[1] * 4
        made = np.frombuffer(self.rows[first * size : last * size], np.int32).reshape(
            last - first, -1
        )
        if self.feed:
            made[:, 0] = [self.fed_id(step + 1) for step in range(first, last)]
        return np.concatenate([prompt[start:], made])
