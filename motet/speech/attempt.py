"""Watches one generation, and stops it if it falls silent or runs on."""

import re
import time

from motet.audio.silence import SilenceGate
from motet.engine.client import Engine
from motet.engine.messages import Job
from motet.speech.events import FinishReason, GuardReason
from motet.speech.resolved import ResolvedRequest

ALLOWANCE_SECONDS, SECONDS_PER_TOKEN = 6.0, 1.0
"""How long a generation may last. This is about twice what slow, expressive speech needs."""
DURATION_SLACK = 1.5
"""It may also last this many times the duration that the request asked for."""

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


class Attempt:
    """One try at a text. The constructor submits its job, and may raise `RequestError`.

    Read `generation`, and give each chunk to `guard`. The guards look only at the samples, so a
    seed gives the same audio however it was chunked.
    """

    def __init__(self, engine: Engine, resolved: ResolvedRequest, text: str, job: Job) -> None:
        self.text = text
        self.job = job
        self.generation = engine.generate(job)
        self.stopped_by: GuardReason | None = None
        self._prompter, self._options = resolved.checkpoint.prompter, resolved.options
        self._capabilities = resolved.capabilities
        self._bytes_per_second = 2 * resolved.capabilities.sample_rate
        self._allowance_bytes: int | None = None
        self._starts_at = job.starts_at
        self.gate = self._new_gate()

    @property
    def finish_reason(self) -> FinishReason:
        if self.stopped_by:
            return "guard"
        return self.generation.finished.reason if self.generation.finished else "stop"

    @property
    def is_over(self) -> bool:
        return bool(self.generation.finished or self.stopped_by)

    @property
    def speech_seconds(self) -> float:
        """The time from its first sound to its last."""
        return self.gate.sounded / self._bytes_per_second

    @property
    def steps(self) -> int:
        """The steps that its audio has taken so far."""
        generation, capabilities = self.generation, self._capabilities
        if generation.finished and not self.stopped_by:
            return generation.finished.steps
        size = self.gate.position if self.stopped_by else generation.received
        frames = -(-size // (2 * capabilities.hop))
        return min(frames and frames + capabilities.delay_steps, self.job.max_steps)

    def feed(self, word: str, final: bool) -> None:
        self.generation.feed(self._prompter.more(word, final), final)
        self.text += word
        self._allowance_bytes = None

    def retime(self, starts_at: float) -> None:
        """Tell the engine when the first sample that passes the guards is played."""
        self._starts_at = starts_at
        trimmed_seconds = self.gate.trimmed / self._bytes_per_second / self.job.speed
        self.generation.retime(starts_at - trimmed_seconds)

    def guard(self, made: bytes) -> bytes:
        """Return what may be sent of a chunk, and stop a generation that has gone wrong."""
        if self._options.raw:
            return made
        gate, trimmed_before = self.gate, self.gate.trimmed
        allowed = made[: self._allowed_end(gate.position + len(made)) - gate.position]
        pcm = gate.push(allowed)
        if gate.dead or len(allowed) < len(made):
            self.generation.cancel()
            self.stopped_by = "silence" if gate.dead else "overrun"
        elif gate.trimmed > trimmed_before and self.job.paced:
            # The engine counts the trimmed audio as being in the listener's hands.
            self.retime(max(time.monotonic(), self._starts_at or 0))
        return pcm

    def finish(self) -> bytes:
        """Return the silence at the end that `guard` has held back."""
        return self.gate.finish(stopped=self.stopped_by is not None)

    def _new_gate(self) -> SilenceGate:
        """Make a gate that trims the opening silence, unless a model's own tag asks for it."""
        prompter, capabilities, text = self._prompter, self._capabilities, self.text
        pauses, trim = prompter.pause_seconds(text), True
        if pauses and (tags := capabilities.tags):
            first_word = _LETTER_OR_DIGIT.search(tags.sub(lambda tag: " " * len(tag[0]), text))
            trim = not prompter.pause_seconds(text[: first_word.start() if first_word else None])
        return SilenceGate(capabilities.sample_rate, capabilities.hop, pauses, trim)

    def _allowed_end(self, end: int) -> int:
        """Return `end`, or the earlier byte at which the generation has run on for too long."""
        if end <= ALLOWANCE_SECONDS * self._bytes_per_second:
            return end  # most segments are over before their tokens need counting
        if self._allowance_bytes is None:
            prompter, capabilities = self._prompter, self._capabilities
            seconds = ALLOWANCE_SECONDS + SECONDS_PER_TOKEN * prompter.count_tokens(self.text)
            frames = (seconds + prompter.pause_seconds(self.text)) / capabilities.frame_seconds
            frames = max(frames, DURATION_SLACK * (self._options.duration_tokens or 0))
            self._allowance_bytes = 2 * capabilities.hop * round(frames)
        return min(end, self._allowance_bytes)
