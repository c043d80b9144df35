"""Holds a request whose checkpoint and voice have been found. Only its text is missing."""

import sys
from dataclasses import dataclass, field, replace

from motet.engine.client import Checkpoint
from motet.errors import RequestError, invalid
from motet.models.prompt import Capabilities, Ids, Prompt, SamplingParams, Script
from motet.speech.request import Options
from motet.speech.speaker import InventedSpeaker
from motet.text.dialogue import DialogueSegmenter, TurnPacker, TurnText
from motet.text.segment import Segment
from motet.text.segmenter import Segmenter, TextRules
from motet.text.speakers import highest_speaker, speakers_in
from motet.text.splitter import Granularity


@dataclass(frozen=True, slots=True)
class ResolvedRequest:
    """Any number of utterances may share one, and all of them keep its voice."""

    options: Options
    """These options hold no `ref_audio`, which would take much memory while requests wait."""
    checkpoint: Checkpoint
    voice: str
    """This is the voice's id, `inline` for a clip in the request, or `none`."""
    ignored: tuple[str, ...]
    """The request's fields that have no effect are named here."""
    script: Script
    """The script is complete, except for its text."""
    sampling: tuple[SamplingParams, SamplingParams]
    text_rules: TextRules
    anchor_frames: int
    """If the model invents the speaker, later segments clone this many frames of the first."""
    room: int | None
    """This much text fits in one generation. It is None if the text must not be split."""
    speaker: InventedSpeaker = field(default_factory=InventedSpeaker)
    turns: tuple["ResolvedTurn", ...] = ()
    """Only a dialogue has turns. The other fields are then those of its first turn."""
    packs_turns: bool = False
    """Its turns share one script, so that several of them can be spoken in one generation."""

    @property
    def capabilities(self) -> Capabilities:
        return self.checkpoint.capabilities

    @property
    def transcript_field(self) -> str:
        """This names the clip's transcript in a list of ignored fields."""
        return "ref_text" if self.voice == "inline" else "voice.ref_text"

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

    def offer_anchor(self, text: str, codes: Ids | None) -> None:
        """Offer a finished generation as the anchor. One with several speakers is of no use."""
        if self.anchor_frames and codes is not None and self._has_only_first_speaker(text):
            frame_seconds = self.capabilities.frame_seconds
            self.speaker.offer(codes[: self.anchor_frames], frame_seconds, self._speaker_key)

    def note_speakers(self, script: Script) -> None:
        """Note who speaks in a tagged script. Raise `RequestError` if a voice would change."""
        invented = {n for n in speakers_in(script.text) if n > _count_clips(script)}
        will_be_anchored = self.anchor_frames > 0 and self._has_only_first_speaker(script.text)
        self.speaker.introduce(invented, will_be_anchored, self._speaker_key)

    def _has_only_first_speaker(self, text: str) -> bool:
        return not self.capabilities.reads_speaker_tags or speakers_in(text) <= {1}

    def script_for(self, text: str, granularity: Granularity) -> Script:
        script = self.script
        if self.anchor_frames:
            script = replace(script, clip=self.speaker.anchor(self._speaker_key))
        if granularity == "token":  # A transcript's place in the prompt depends on the whole text.
            text = text.lstrip()
            script = replace(script, live=True, non_streaming_mode=False, ref_text=None)
        return replace(script, text=text)

    def ignored_with(self, granularity: Granularity) -> tuple[str, ...]:
        """Return the fields that have no effect when the text is cut in this way."""
        drops_transcript = granularity == "token" and self.script.ref_text
        return (*self.ignored, self.transcript_field) if drops_transcript else self.ignored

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
        rules = self.text_rules
        has_tags = rules.speaker_tags and not rules.raw
        if has_tags and highest_speaker(text) > _count_clips(self.script):
            rules = replace(rules, size=self.room, pauses_split=False)  # to keep the speakers
        segmenter = Segmenter(rules, granularity)
        segmenter.write(text)
        segmenter.flush(is_last=True)
        return segmenter

    def granularity(self, asked: Granularity | None) -> Granularity:
        """Choose how text that arrives piece by piece is cut, and refuse a way that cannot work."""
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
    """On a model that reads speaker tags, this is the number in the turn's tag."""


def _count_clips(script: Script) -> int:
    return len(script.speakers) or int(script.clip is not None)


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
        raise invalid("duration_tokens", f"the context has room for at most {room:,}")
