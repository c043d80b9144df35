"""An engine whose model says what a test tells it to: real models misbehave only by chance.

The prompter, the handle and the generations are the real ones. Only the process is left out.
"""

import asyncio
import io
import zlib
from functools import cache

import numpy as np
import soundfile

from motet.audio.formats import AudioSpec
from motet.engine import messages
from motet.engine.client import Checkpoint, Engine
from motet.engine.messages import Cancel, Encode, Encoded, Feed, Finished, Ready, Submit
from motet.engine.settings import Settings
from motet.models import registry
from motet.models.prompt import EncodedClip
from motet.speech import early_stop
from motet.speech.admission import EncodingAdmission
from motet.speech.encode_queue import EncodeQueue
from motet.speech.events import Audio, Done, SegmentStart
from motet.speech.output import Output
from motet.speech.request import Options
from motet.speech.service import SpeechService
from motet.voices.store import VoiceStore
from tests.servers import FIXTURES

RATE = 24_000
CUSTOM, SMALL, BASE, DESIGN = (
    FIXTURES / "qwen3-tts" / name for name in ("custom-1b7", "custom-0b6", "base-0b6", "design-1b7")
)
HIGGS, MOSS = FIXTURES / "higgs-tts/tiny-tied", FIXTURES / "moss-tts/tts-6"
MOSS_DESIGN = FIXTURES / "moss-tts/voice-generator"
MOSS_DIALOGUE = FIXTURES / "moss-tts/ttsd"
CODECS = dict.fromkeys([MOSS, MOSS_DESIGN, MOSS_DIALOGUE], str(FIXTURES / "moss-tts/codec"))


def tone(seconds, dbfs=-12, hertz=200, rate=RATE):
    wave = np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)
    return (wave * 2**0.5 * 10 ** (dbfs / 20) * 32768).astype(np.int16)


def hush(seconds):
    """Room tone."""
    return tone(seconds, dbfs=-60)


def wav(samples, rate=RATE, **how):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, **{"format": "WAV"} | how)
    return file.getvalue()


def seconds(pcm):
    return len(pcm) / 2 / RATE


@cache
def prompter(model):
    return registry.prompter(registry.find(str(model), CODECS.get(model)))


class ScriptedEngine(Engine):
    """`says(job)` gives a job's samples, or None to leave it to the test's `play` and `finish`."""

    def __init__(self, model, says, context=4096, frames_a_chunk=2, more=()):
        super().__init__(Settings(max_queue=0))
        self.state, self.prompter = "ready", prompter(model)
        self.checkpoints = tuple(
            Checkpoint(index, each.name, prompter(each))
            for index, each in enumerate((model, *more))
        )
        self.info = Ready("cpu", "float32", 16, context, context, 0)
        self.says, self.frames_a_chunk = says, frames_a_chunk
        self.commands, self.jobs, self.ids = [], [], []
        self.encodes_at_once = True

    @property
    def busy(self):
        return len(self._generations) + len(self._clips)

    def sent(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]

    def play(self, index, samples, prebuffer=0.0):
        step = self.frames_a_chunk * self.prompter.capabilities.hop
        for start in range(0, len(samples), step):
            self._route(
                messages.Audio(self.ids[index], samples[start : start + step].tobytes(), prebuffer)
            )

    def finish(self, index, frames=1, reason="stop"):
        codes = np.full(
            (frames, self.prompter.blank_clip(RATE).codes.shape[1]), index + 1, np.int32
        )
        self._route(Finished(self.ids[index], reason, frames, 0.25, codes))

    def answer(self, encode):
        blank = self.checkpoints[encode.checkpoint].prompter.blank_clip(len(encode.samples))
        mark = zlib.crc32(encode.samples.tobytes()) % 10_000
        self._route(Encoded(encode.id, EncodedClip(blank.codes + mark, blank.vector)))

    def _send(self, command):
        self.commands.append(command)
        soon = asyncio.get_running_loop().call_soon
        match command:
            case Submit():
                self.jobs.append(command.job)
                self.ids.append(command.id)
                if not command.job.prompt.live:
                    soon(self._speak, len(self.jobs) - 1)
            case Feed(final=True):
                soon(self._speak, self.ids.index(command.id))
            case Encode() if self.encodes_at_once:
                soon(self.answer, command)
            case Cancel():
                super()._send(command)

    def _speak(self, index):
        job, hop = self.jobs[index], self.prompter.capabilities.hop
        if (samples := self.says(job)) is not None:
            kept = samples[: job.max_steps * hop]
            self.play(index, kept)
            self.finish(index, len(kept) // hop, "length" if len(kept) < len(samples) else "stop")


def allow_any_pace(monkeypatch):
    """A stand-in model says any text in a moment, which the guard would take for an early stop."""
    monkeypatch.setattr(early_stop, "is_too_short", lambda *_: False)


def scripted(*takes, model=CUSTOM, folder=None, **how):
    """A service whose model says each take in turn, and then the last one for ever."""
    takes = list(takes or [tone(0.8)])
    engine = ScriptedEngine(model, lambda _: takes.pop(0) if takes[1:] else takes[0], **how)
    return SpeechService(engine, VoiceStore(folder))


async def resolve_for(service, **fields):
    return await service.resolve(Options.parse(fields))


class Heard:
    """The events so far, with audio as plain bytes. Await `task` for the rest."""

    def __init__(self, utterance, output=None):
        self.utterance, self.events = utterance, []
        self.output = output or Output(
            utterance, AudioSpec(), "stream", EncodeQueue(), EncodingAdmission(None)
        )
        self.task = asyncio.create_task(self._listen())

    async def _listen(self):
        async for event in self.output:
            if not isinstance(event, Done):
                self.events.append(event.data if isinstance(event, Audio) else event)

    @property
    def pcm(self):
        return b"".join(event for event in self.events if isinstance(event, bytes))

    @property
    def texts(self):
        return [event.segment.written for event in self.events if isinstance(event, SegmentStart)]


async def hear(service, text="Hello there.", paced=True, **fields):
    heard = Heard(service.speak(await resolve_for(service, **fields), text, paced=paced))
    await heard.task
    return heard


async def settle():
    """Let everything that can run without a clock do so."""
    for _ in range(20):
        await asyncio.sleep(0)
