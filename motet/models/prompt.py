"""The half of the model interface that needs no torch: what a model can do, and its prompts.

Every position of every family is a *row* of ids, one for each of the model's embedding tables.
The front end builds rows; the engine only moves them.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int32]
Samples: TypeAlias = NDArray[np.float32]

NONE = -1
"""In a row: this table adds nothing to the position's embedding."""

SPEAKER_TAG = re.compile(r"\[S\d+\]")
"""Says who speaks next, on a model that `reads_speaker_tags`."""
MOST_SPEAKERS = 5


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one code is chosen from its logits. Temperature 0 is greedy; `top_k` 0 is off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True, slots=True)
class Sampling:
    """Every random choice of a generation is a function of this and the logits."""

    main: SamplingParams
    """Qwen's talker, or the audio codebooks of a delay-pattern model."""
    secondary: SamplingParams
    """Qwen's code predictor, or MOSS's text channel."""
    seed: int = 0  # int64


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a checkpoint can do."""

    family: str
    sample_rate: int
    hop: int
    """Samples in a frame."""
    context: int
    """The most positions in a generation, prompt and steps together."""
    sampling: Sampling
    supports: frozenset[str]
    """The model-dependent request fields that it honours, by their API names."""
    voices: tuple[str, ...] = ()
    """Presets, in lower case."""
    languages: tuple[str, ...] = ()
    """English names, in lower case."""
    task_type: str | None = None
    needs_clip: bool = False
    """It has no voice but a cloned one."""
    designs_voices: bool = False
    """`instructions` describe the speaker, and every generation is a new one."""
    needs_description: bool = False
    """It cannot speak without `instructions`."""
    takes_live_text: bool = False
    """Text can be fed into a running generation (`Script.live`)."""
    extra_steps: int = 0
    """F frames take at most F + this many steps."""
    delay_steps: int = 0
    """How many of those extra steps come before the step that completes the first frame."""
    silent_frames: int = 0
    """How many frames of silence its speech opens with. Alone they are of no use to a listener."""
    tags: re.Pattern[str] | None = None
    """Matches the control tags that may stand in a text."""
    lasting_tags: re.Pattern[str] | None = None
    """Matches those that colour a whole generation, and must be repeated after a split."""
    notice: str | None = None
    """What the operator must be told once, at start-up."""

    @property
    def frame_seconds(self) -> float:
        return self.hop / self.sample_rate

    @property
    def reads_speaker_tags(self) -> bool:
        """Whether one generation has several speakers, among whom `[S1]`, `[S2]`, ... choose."""
        return "references" in self.supports


@dataclass(frozen=True, slots=True)
class EncodedClip:
    """A reference clip as the model hears it."""

    codes: Ids  # [frames, codebooks]
    vector: Samples | None = None  # [hidden], from a speaker encoder


@dataclass(frozen=True, slots=True)
class SpeakerClip:
    """The clip of one of several speakers, and its transcript."""

    clip: EncodedClip
    transcript: str | None = None


@dataclass(frozen=True, slots=True)
class Script:
    """What one generation says and how. Its fields have been checked against the `Capabilities`."""

    text: str
    voice: str | None = None
    """One of `Capabilities.voices`."""
    language: str | None = None
    """One of `Capabilities.languages`; None is automatic."""
    instructions: str | None = None
    clip: EncodedClip | None = None
    ref_text: str | None = None
    """The clip's transcript; None clones from the sound alone (`x_vector_only_mode`)."""
    speakers: tuple[SpeakerClip, ...] = ()
    """For `[S1]`, `[S2]` and so on. With transcripts, `clip` is all their clips end to end."""
    non_streaming_mode: bool | None = None
    """None is the checkpoint's default."""
    duration_tokens: int | None = None
    markup_free: bool = False
    """Every character of `text` is meant, so a family's own normaliser must not strip Markdown."""
    live: bool = False
    """`text` is only the beginning: more follows through `Prompter.more`."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """All that the engine is told of a script."""

    rows: Ids  # [positions, columns]
    vector: Samples | None = None
    """An embedding that is in no table. The model knows from the rows where it goes."""
    feed: tuple[int, ...] = ()
    """If not empty, id n is column 0 of the row after step n; the last one repeats."""
    live: bool = False
    """`feed` is not complete, and the generation waits when it runs out."""
    primer: Ids | None = None
    """Frames [frames, codebooks] that the codec decodes first, unheard."""
    unheard: int = 0
    """How many of the generated frames are decoded, but not heard either."""


class Prompter(ABC):
    """Turns scripts into prompts for one checkpoint."""

    capabilities: Capabilities

    @abstractmethod
    def prompt(self, script: Script) -> Prompt: ...

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def blank_clip(self, samples: int) -> EncodedClip:
        """Shaped like the encoding of so long a clip: it sizes a prompt before any work is done."""

    def pause_seconds(self, text: str) -> float:
        """The most silence that the tags in `text` ask for, all together."""
        return 0.0

    def more(self, text: str, final: bool) -> tuple[int, ...]:
        """What to append to a live prompt's feed. `text` must begin at the start of a word."""
        raise NotImplementedError(f"{self.capabilities.family} takes no live text")
