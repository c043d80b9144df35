"""A job inside the engine, from its arrival to its last sample, as plain data."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Literal

import numpy as np

from motet.engine.messages import Job
from motet.models.prompt import Ids


@dataclass(frozen=True)
class FrameSpec:
    """What the engine must know of a model's frames."""

    codebooks: int
    hop: int
    sample_rate: int
    lag: int = 0
    """See `Codec.lag`."""
    delay_steps: int = 0
    """See `Capabilities.delay_steps`."""
    silent_frames: int = 0
    """See `Capabilities.silent_frames`."""
    max_chunk: int = field(kw_only=True)
    """The most frames of one stream that the codec takes in one call."""

    @cached_property
    def frame_seconds(self) -> float:
        return self.hop / self.sample_rate

    @cached_property
    def flush_frames(self) -> int:
        """The frames of zeros that bring the last samples out of a codec that looks ahead."""
        return math.ceil(self.lag / self.hop)

    @cached_property
    def opening_steps(self) -> int:
        """The steps that a stream takes before its first sound can be decoded."""
        return self.delay_steps + self.flush_frames + self.silent_frames + 1

    @cached_property
    def opening_seconds(self) -> float:
        """How long those steps take at the slowest pace that keeps a listener fed."""
        return self.opening_steps * self.frame_seconds


class Status(Enum):
    """Where a stream is in its life. A cancel or a failure leads from any status to ENDED.

    WAITING ──▶ RUNNING ──▶ DRAINING ──▶ ENDED
                 ▲   │         ▲
                 │   ▼         │
               PREEMPTED ──────┘
    """

    WAITING = auto()
    """It is in a queue, and has no slot."""
    RUNNING = auto()
    """It has a slot and pages."""
    PREEMPTED = auto()
    """It has lost its pages, and will rebuild them from its rows. It keeps its slot."""
    DRAINING = auto()
    """The model is done with it. It keeps its slot until the codec has decoded the last frames."""
    ENDED = auto()
    """It has left the engine. Results that are still in flight for it are dropped."""


GENERATING = (Status.RUNNING, Status.PREEMPTED)


@dataclass(eq=False, slots=True)
class Stream:
    """One generation in the engine. The scheduler and the batcher advance its counters."""

    id: int
    job: Job
    spec: FrameSpec
    arrived: float
    max_steps: int
    codec: int = 0
    """Streams with the same number can be in one codec call, even from different checkpoints."""
    status: Status = Status.WAITING

    # Its place on the device
    slot: int = -1
    admitted_at: float = 0.0
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """Prefix-cache keys, one for each full page of the prompt."""
    filled: int = 0
    """How many positions the KV cache holds, once the steps in flight have run."""
    express: bool = False
    """Whether streams that can wait sit out until its first chunk, so that its steps are short."""
    alone: bool = True
    """Whether it has never had a neighbour. Its chunks then have sizes that repeat exactly."""

    # Its steps
    launched: int = 0
    settled: int = 0
    """How many steps have returned their result. This trails `launched` while a step runs."""
    served_at: float = 0.0
    """When it last had a row in a step."""
    rows: bytearray = field(default_factory=bytearray)
    """The int32 row that each settled step produced. A replay after preemption needs only these."""
    finish_reason: Literal["stop", "length"] | None = None
    """Why the model stopped. It is set when the stream starts to drain."""

    # Its frames, counted from the primer's first:
    #
    #   | primer | unheard | look-ahead | heard ...
    #            primer_frames          quiet_frames
    #                      hidden_frames
    codes: bytearray = field(default_factory=bytearray)
    frames: int = 0
    decoded: int = 0
    """How many frames have been handed to the codec."""
    primer_frames: int = field(init=False)
    hidden_frames: int = field(init=False)
    """The leading frames, whose samples are decoded and then dropped."""
    quiet_frames: int = field(init=False)
    """The hidden frames and the codec's look-ahead. The next frame is the first to be heard."""

    # Its client
    paused: bool = False
    feed: list[int] = field(init=False)
    live: bool = field(init=False)
    """Whether more ids may be added to `feed`."""
    starts_at: float | None = field(init=False)
    """When its first sample is played. With None, it is played as soon as it exists."""
    pace: float = field(init=False)
    """The seconds that one frame lasts for its listener."""
    prompt_length: int = field(init=False)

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
        """How many positions the KV cache must hold before its next frame can be sampled."""
        return self.prompt_length + self.launched

    @property
    def stalled(self) -> bool:
        """Whether it waits for its client to read, or to send more text."""
        return self.paused or (self.live and self.launched > len(self.feed))

    @property
    def runnable(self) -> bool:
        """Whether it can take a step. It may not run more than two chunks ahead of the codec."""
        done = self.decoded if self.decoded > self.primer_frames else self.primer_frames
        return (
            self.status in GENERATING
            and self.launched < self.max_steps
            and self.frames - done <= 2 * self.spec.max_chunk
            and not self.stalled
        )

    def deadline(self, frames: int) -> float | None:
        """Say when the listener will have heard this many frames, or None before playback."""
        if self.starts_at is None:
            return None
        heard = frames - self.quiet_frames
        return self.starts_at + heard * self.pace if heard > 0 else self.starts_at

    def slack(self, frames: int, now: float) -> float:
        """Return the seconds until the listener has heard this many frames.

        A step or a codec call may take only a share of that. It is never less than one frame,
        because smaller work would slow all streams more than it helped this one, which may be late
        only because its leading silence was trimmed.
        """
        deadline = self.deadline(frames)
        if deadline is None:
            return self.pace if self.launched else math.inf
        return max(deadline - now, self.pace)

    def fed_id(self, step: int) -> int:
        """Give column 0 of the row that `step` takes in."""
        return self.feed[min(step, len(self.feed)) - 1]

    def inputs(self, start: int, end: int) -> Ids:
        """Give the rows at these positions: the prompt's, and in a replay the generated ones."""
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
