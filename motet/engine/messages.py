"""Everything that crosses between the front end and the engine's process.

Times are `time.monotonic()`, which both processes share.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from motet.models.prompt import EncodedClip, Ids, Prompt, Samples, Sampling


@dataclass(frozen=True, slots=True)
class Job:
    """One generation."""

    prompt: Prompt
    sampling: Sampling
    max_steps: int
    """Lowered to the context's room."""
    paced: bool = True
    """Someone listens as it is made. Otherwise it is a whole file, and takes what time is left."""
    speed: float = 1.0
    """Seconds of this audio that the listener uses up in a second."""
    starts_at: float | None = None
    """When its first sample will be played. None: as soon as it exists."""
    continuation: bool = False
    """A later segment, or a retry, of a request that was accepted. It is never refused."""
    utterance: int | None = None
    """A random number that is the same in all jobs of one listener. None: this job stands alone."""
    last: bool = True
    """No later job of the utterance will come. Until one says so, or `Release` is sent, the
    engine keeps room for the listener, even while none of its jobs is running."""
    checkpoint: int = 0
    """Which checkpoint speaks it, by its place in `Settings.models`."""
    other_checkpoints: tuple[int, ...] = ()
    """Those that speak other turns of the same dialogue. The listener needs time on each."""


@dataclass(frozen=True, slots=True)
class Submit:
    id: int
    job: Job


@dataclass(frozen=True, slots=True)
class Cancel:
    id: int


@dataclass(frozen=True, slots=True)
class Feed:
    id: int
    ids: tuple[int, ...]
    final: bool


@dataclass(frozen=True, slots=True)
class Pause:
    id: int
    paused: bool


@dataclass(frozen=True, slots=True)
class Retime:
    id: int
    starts_at: float


@dataclass(frozen=True, slots=True)
class Release:
    """An utterance has ended or was cancelled before it submitted a job marked `last`."""

    utterance: int


@dataclass(frozen=True, slots=True)
class Encode:
    id: int
    key: Hashable
    """Equal keys mean equal samples. The engine keeps each checkpoint's result under its key."""
    samples: Samples
    checkpoint: int = 0


Command: TypeAlias = Submit | Cancel | Feed | Pause | Retime | Release | Encode


def takes_a_place(command: Command) -> bool:
    """Whether the command starts a job that counts towards a full engine until it ends.

    Files and later segments do not count. They leave slots free and wait in queues of their own,
    so however many there are, they are no reason to refuse a listener.
    """
    if isinstance(command, Submit):
        return command.job.paced and not command.job.continuation
    return isinstance(command, Encode)


@dataclass(frozen=True, slots=True)
class Attach:
    """From the engine's parent. It brings the socket of one more front end."""


@dataclass(frozen=True, slots=True)
class Loading:
    """The engine knows its device, and has not yet read the weights."""

    gpu_name: str = ""
    gpu_sms: int = 0
    """The number of SMs in the CUDA device; 0 on any other device."""


@dataclass(frozen=True, slots=True)
class Ready:
    """Warm-up has produced audio."""

    device: str
    dtype: str
    max_streams: int
    kv_tokens: int
    context: int
    """The most positions in a generation: the longest context, or a whole cache if smaller."""
    memory_bytes: int
    """That torch holds on the GPU after warm-up; 0 elsewhere."""
    kernels: str = "torch"
    offloaded: bool = False
    """Whether the text embedding and the clip encoder were left in the host's memory."""
    real_time_factor: float = 0.0
    """The seconds that a lone stream needs for each second of its audio, as timed at warm-up."""
    slowest: int = 0
    """The checkpoint that has this factor. No other has a higher one."""


@dataclass(frozen=True, slots=True)
class Audio:
    id: int
    pcm: bytes  # signed 16-bit mono at the card's sample rate, never empty
    prebuffer: float = 0.0
    """Seconds of audio to have in hand before playback begins, at the engine's present load."""

    def __reduce__(self) -> tuple[type["Audio"], tuple[int, bytes, float]]:
        # The engine's thread pickles hundreds in a step, and a dataclass's own way is slow.
        return Audio, (self.id, self.pcm, self.prebuffer)


@dataclass(frozen=True, slots=True)
class Finished:
    id: int
    reason: Literal["stop", "length"]
    steps: int
    queue_seconds: float
    codes: Ids  # [frames, codebooks], as generated: no primer, and the unheard ones too


@dataclass(frozen=True, slots=True)
class Failed:
    id: int
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Encoded:
    id: int
    clip: EncodedClip
    cached: bool = False
    """Whether the work had been done, or begun, for another request."""


@dataclass(frozen=True, slots=True)
class Stats:
    """Sent to the parent ten times a second while there is work, and otherwise once a second."""

    running: int = 0
    waiting: int = 0
    kv_tokens_used: int = 0
    steps: int = 0
    frames: int = 0
    preemptions: int = 0
    cached_positions: int = 0
    """Prompt positions that came from the prefix cache, in all."""
    primed_frames: int = 0
    """Primer frames that the codec had to decode, in all."""
    recent_steps: tuple[tuple[int, float], ...] = ()
    """Rows and seconds of each step since the last report."""


@dataclass(frozen=True, slots=True)
class Logged:
    """A log record. The parent writes it, so a log that nobody reads cannot block the engine."""

    level: int
    text: str


@dataclass(frozen=True, slots=True)
class Fatal:
    """The engine cannot start or go on."""

    message: str


@dataclass(frozen=True, slots=True)
class TakenElsewhere:
    """How many places the other front ends have taken, while the engine is full. Otherwise 0."""

    places: int


Event: TypeAlias = Loading | Ready | Audio | Finished | Failed | Encoded | Stats | Logged | Fatal
