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
"""In a row, this means that the column's table adds nothing to the position's embedding."""

SPEAKER_TAG = re.compile(r"\[S\d+\]")
"""This tag says who speaks next, on a model that `reads_speaker_tags`."""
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
    """The settings for Qwen's talker, or for the audio codebooks of a delay-pattern model."""
    secondary: SamplingParams
    """The settings for Qwen's code predictor, or for MOSS's text channel."""
    seed: int = 0  # int64


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a checkpoint can do."""

    family: str
    sample_rate: int
    hop: int
    """The number of samples in a frame."""
    context: int
    """The most positions in a generation, prompt and steps together."""
    sampling: Sampling
    supports: frozenset[str]
    """The model-dependent request fields that it honours, by their API names."""
    voices: tuple[str, ...] = ()
    """The names of its presets, in lower case."""
    languages: tuple[str, ...] = ()
    """The English names of its languages, in lower case."""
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
    """A generation takes at most this many more steps than it makes frames."""
    delay_steps: int = 0
    """How many of those extra steps come before the step that completes the first frame."""
    silent_frames: int = 0
    """How many silent frames its speech begins with. The first chunk must go beyond them."""
    tags: re.Pattern[str] | None = None
    """Matches the control tags that may stand in a text."""
    lasting_tags: re.Pattern[str] | None = None
    """Matches the tags that act on a whole generation, and must be repeated after a split."""
    notice: str | None = None
    """What the operator must be told once, at start-up."""

    @property
    def frame_seconds(self) -> float:
        return self.hop / self.sample_rate

    @property
    def reads_speaker_tags(self) -> bool:
        """Whether one generation can have several speakers, chosen by `[S1]`, `[S2]` and so on."""
        return "references" in self.supports


@dataclass(frozen=True, slots=True)
class EncodedClip:
    """A reference clip in the form that a prompt takes."""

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
    """One of `Capabilities.languages`. With None, the model detects the language."""
    instructions: str | None = None
    clip: EncodedClip | None = None
    ref_text: str | None = None
    """The clip's transcript; None clones from the sound alone (`x_vector_only_mode`)."""
    speakers: tuple[SpeakerClip, ...] = ()
    """The clips of `[S1]`, `[S2]` and so on. If they have transcripts, `clip` is all of them
    joined."""
    non_streaming_mode: bool | None = None
    """Whether Qwen's prompt holds the whole text. With None, the checkpoint's default applies."""
    duration_tokens: int | None = None
    markup_free: bool = False
    """`text` has no markup left, so a family's own normaliser must not remove Markdown from it."""
    live: bool = False
    """`text` is only the beginning: more follows through `Prompter.more`."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A script in the form that the engine takes."""

    rows: Ids  # [positions, columns]
    vector: Samples | None = None
    """An embedding that is in no table. The model knows from the rows where it goes."""
    feed: tuple[int, ...] = ()
    """Text ids that are fed one at a time. Id n is column 0 of the row after step n, and the last
    id repeats."""
    live: bool = False
    """`feed` is not complete, and the generation waits when it runs out."""
    primer: Ids | None = None
    """The codec decodes these frames [frames, codebooks] first, and their audio is dropped."""
    unheard: int = 0
    """The audio of this many generated frames is also dropped, after the primer's."""


class Prompter(ABC):
    """Turns scripts into prompts for one checkpoint."""

    capabilities: Capabilities

    @abstractmethod
    def prompt(self, script: Script) -> Prompt: ...

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def blank_clip(self, samples: int) -> EncodedClip:
        """Return zeros in the shape of an encoded clip, so that a prompt can be sized early."""

    def pause_seconds(self, text: str) -> float:
        """Return the longest silence that all the tags in `text` ask for together."""
        return 0.0

    def more(self, text: str, final: bool) -> tuple[int, ...]:
        """Return the ids to add to a live prompt's feed. `text` must begin at a word's start."""
        raise NotImplementedError(f"{self.capabilities.family} takes no live text")
