"""A request's options, settled against what the loaded model can do."""

import sys
from dataclasses import dataclass

from motet.errors import RequestError, invalid, unsupported
from motet.models.prompt import Capabilities, Prompt, SamplingParams, Script
from motet.speech.request import Options
from motet.text.segmenter import TextRules
from motet.text.splitter import Granularity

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
    capabilities: Capabilities
    voice: str
    """The voice's id, `inline` for a clip in the request, or `none`."""
    ignored: tuple[str, ...]
    script: Script
    """Complete but for its text."""
    sampling: tuple[SamplingParams, SamplingParams]
    text_rules: TextRules
    anchor_frames: int
    """Where the model invents a speaker: how much of the first segment the later ones clone."""

    def granularity(self, asked: Granularity | None) -> Granularity:
        """How text that arrives piece by piece is cut, if `asked` is allowed."""
        unsplit = self.text_rules.size is None
        if asked is None:
            return "none" if unsplit or self.capabilities.designs_voices else "sentence"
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


def check_support(options: Options, capabilities: Capabilities) -> None:
    values = dict(vars(options))
    for field in options.model_fields_set & _MODEL_DEPENDENT.keys():
        if field not in capabilities.supports and values[field] != _MODEL_DEPENDENT[field]:
            raise unsupported(field)
    if options.channels != 1:
        raise RequestError("unsupported_parameter", "This model is mono.", "channels")
    if options.task_type and options.task_type.lower() != (capabilities.task_type or "").lower():
        raise invalid("task_type", f"the loaded checkpoint is {capabilities.task_type}")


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
