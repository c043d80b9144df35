"""A request's options, settled against what the chosen checkpoint can do."""

import sys
from dataclasses import dataclass, field, replace

from motet.engine.client import Checkpoint
from motet.errors import RequestError, invalid, unsupported
from motet.models.prompt import Capabilities, Ids, Prompt, SamplingParams, Script
from motet.speech.request import Options, SpeechRequest
from motet.speech.speaker import InventedSpeaker
from motet.text.dialogue import DialogueSegmenter, TurnPacker, TurnText
from motet.text.segment import Segment
from motet.text.segmenter import Segmenter, TextRules
from motet.text.splitter import Granularity
from motet.voices.settings import find_problem
from motet.voices.voice import Voice

# Fields that not every model honours, and the value of each that asks for nothing.
_MODEL_DEPENDENT = {
    "instructions": None,
    "ref_audio": None,
    "x_vector_only_mode": None,
    "task_type": None,
    "non_streaming_mode": None,
    "duration_tokens": None,
    "repetition_penalty": 1,
    "subtalker_temperature": None,
    "subtalker_top_k": None,
    "subtalker_top_p": None,
}


@dataclass(frozen=True, slots=True)
class ResolvedRequest:
    """Any number of utterances may share one, and all of them keep its voice."""

    options: Options
    """Without `ref_audio`, since many requests may wait in line."""
    checkpoint: Checkpoint
    voice: str
    """The voice's id, `inline` for a clip in the request, or `none`."""
    ignored: tuple[str, ...]
    script: Script
    """Complete but for its text."""
    sampling: tuple[SamplingParams, SamplingParams]
    text_rules: TextRules
    anchor_frames: int
    """Where the model invents a speaker: how much of one segment the later ones clone."""
    speaker: InventedSpeaker = field(default_factory=InventedSpeaker)
    turns: tuple["ResolvedTurn", ...] = ()
    """The turns of a dialogue. The other fields are then those of its first turn."""
    packs_turns: bool = False
    """Its turns share one script, so that several of them can be spoken in one generation."""

    @property
    def capabilities(self) -> Capabilities:
        return self.checkpoint.capabilities

    @property
    def _speaker_key(self) -> tuple[int, str | None]:
        return self.checkpoint.index, self.script.instructions

    def checkpoints_beside(self, checkpoint: Checkpoint) -> tuple[int, ...]:
        """List the other checkpoints that speak in this dialogue."""
        return tuple({turn.resolved.checkpoint.index for turn in self.turns} - {checkpoint.index})

    @property
    def needs_anchor(self) -> bool:
        """Whether the model is yet to invent the speaker, whom later segments must clone."""
        return self.anchor_frames > 0 and self.speaker.anchor(self._speaker_key) is None

    def offer_anchor(self, codes: Ids | None) -> None:
        if self.anchor_frames and codes is not None:
            frame_seconds = self.capabilities.frame_seconds
            self.speaker.offer(codes[: self.anchor_frames], frame_seconds, self._speaker_key)

    def script_for(self, text: str, granularity: Granularity) -> Script:
        script = self.script
        if self.anchor_frames:
            script = replace(script, clip=self.speaker.anchor(self._speaker_key))
        if granularity == "token":  # A transcript's place in the prompt depends on the whole text.
            text = text.lstrip()
            script = replace(script, live=True, non_streaming_mode=False, ref_text=None)
        return replace(script, text=text)

    def ignored_with(self, granularity: Granularity) -> tuple[str, ...]:
        """The fields that have no effect when the text is cut in this way."""
        drops_transcript = (
            granularity == "token" and self.script.ref_text and self.voice == "inline"
        )
        return (*self.ignored, "ref_text") if drops_transcript else self.ignored

    def for_segment(self, segment: Segment) -> "ResolvedRequest":
        return self.turns[segment.turn].resolved if self.turns else self

    def read(
        self, text: str, granularity: Granularity
    ) -> Segmenter | DialogueSegmenter | TurnPacker:
        """Start the text stage on a whole text, or on the turns of a dialogue."""
        if self.turns:
            texts = [
                TurnText(t.text, t.resolved.text_rules, t.pause_after, t.speaker)
                for t in self.turns
            ]
            turns = DialogueSegmenter(texts, granularity)
            return TurnPacker(turns, self.text_rules) if self.packs_turns else turns
        segmenter = Segmenter(self.text_rules, granularity)
        segmenter.write(text)
        segmenter.flush()
        return segmenter

    def granularity(self, asked: Granularity | None) -> Granularity:
        """How text that arrives piece by piece is cut, if `asked` is allowed."""
        unsplit = self.text_rules.size is None
        if asked is None:
            return "none" if unsplit or not self.text_rules.pauses_split else "sentence"
        if unsplit and asked != "none":
            raise invalid("split_granularity", "with 'raw' or 'duration_tokens' it must be none")
        if asked == "token" and not self.capabilities.takes_live_text:
            message = "This model cannot take text word by word. Use sentence or clause."
            raise RequestError("unsupported_parameter", message, "split_granularity")
        if asked == "token" and self.options.non_streaming_mode:
            raise invalid("split_granularity", "token needs 'non_streaming_mode' to be false")
        if asked == "token" and self.options.frames_per_character:
            raise invalid("split_granularity", "token cannot be used with 'frames_per_character'")
        return asked

    def max_steps(self, text: str, steps_so_far: int) -> int:
        """Return the most steps that the request allows the generation of this text."""
        options = self.options
        steps = (options.max_new_tokens or sys.maxsize) - steps_so_far
        if options.frames_per_character:
            frames = max(1, round(len(text) * options.frames_per_character))
            steps = min(steps, frames + self.capabilities.extra_steps)
        return steps


@dataclass(frozen=True, slots=True)
class ResolvedTurn:
    resolved: ResolvedRequest
    text: str
    pause_after: float
    speaker: int = 1
    """The number in its tag, on a model that reads speaker tags."""


def apply_voice_settings(
    options: Options, voice: Voice, capabilities: Capabilities
) -> tuple[Options, tuple[str, ...]]:
    """Fill what the request leaves out from the voice, and name the settings that cannot apply.

    Pronunciations are left to the caller, because they add to the request's own.
    """
    is_dialogue = isinstance(options, SpeechRequest) and bool(options.turns)
    applied, ignored = {}, []
    for name, value in voice.given_settings().items():
        overridden = name in options.model_fields_set and getattr(options, name) is not None
        if overridden or name == "pronunciations":
            continue
        is_shared = is_dialogue and name in ("speed", "volume")  # all turns have one encoder
        if is_shared or find_problem(name, value, capabilities):
            ignored.append(f"voice.{name}")
        else:
            applied[name] = value
    return options.model_copy(update=applied) if applied else options, tuple(ignored)


def check_support(options: Options, capabilities: Capabilities) -> None:
    if options.references and not capabilities.reads_speaker_tags:
        raise invalid("references", "this model takes a list of one object")
    values = dict(vars(options))
    for name in options.model_fields_set & _MODEL_DEPENDENT.keys():
        if name not in capabilities.supports and values[name] != _MODEL_DEPENDENT[name]:
            raise unsupported(name)
    if options.channels != 1:
        raise RequestError("unsupported_parameter", "This model is mono.", "channels")
    if options.task_type and options.task_type.lower() != (capabilities.task_type or "").lower():
        raise invalid("task_type", f"the checkpoint is {capabilities.task_type}")


def choose_sampling(
    options: Options, capabilities: Capabilities
) -> tuple[SamplingParams, SamplingParams]:
    o, default = options, capabilities.sampling
    main = _sampling_params(default.main, o.temperature, o.top_k, o.top_p, o.repetition_penalty)
    temperature = 0.0 if o.temperature == 0 else o.subtalker_temperature
    return main, _sampling_params(
        default.secondary, temperature, o.subtalker_top_k, o.subtalker_top_p, None
    )


def check_fit(prompt: Prompt, script: Script, capabilities: Capabilities, context: int) -> None:
    """Refuse a prompt that leaves no room for speech."""
    room = context - len(prompt.rows) - capabilities.extra_steps
    if room < 1:
        message = (
            f"The prompt takes {len(prompt.rows):,} of the {context:,} positions that a generation "
            "can have, which leaves no room for speech. Shorten the text, instructions or clip."
        )
        raise RequestError("input_too_long", message, "input")
    if script.duration_tokens and script.duration_tokens > room:
        raise invalid("duration_tokens", f"the context has room for {room:,}")


def _sampling_params(
    default: SamplingParams,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
) -> SamplingParams:
    return SamplingParams(
        default.temperature if temperature is None else temperature,
        default.top_k if top_k is None else min(max(top_k, 0), 2**31 - 1),
        top_p or default.top_p,
        repetition_penalty or default.repetition_penalty,
    )
