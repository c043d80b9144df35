"""Every golden case of every family: a request, and what the reference code made of it."""

import json
import wave
from base64 import b64encode
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from motet.engine.messages import Job
from motet.models import hub, registry
from motet.models.prompt import Sampling, Script, SpeakerClip

FIXTURES = Path(__file__).parent / "fixtures"
SHARED = Path(__file__).parents[2] / "shared"
LANGUAGES = {"auto": None, "fr": "french", "de": "german"}


@dataclass(frozen=True)
class Checkpoint:
    family: str
    folder: Path
    codec: Path | None = None

    def __str__(self):
        return f"{self.family}/{self.folder.name}"

    @property
    def source(self):
        return registry.find(str(self.folder), self.codec and str(self.codec))

    @property
    def cases(self):
        return [case for case in CASES if case.checkpoint == self]


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    checkpoint: Checkpoint
    request: dict
    golden: Path
    prefix: str = ""

    def __str__(self):
        return f"{self.checkpoint.family}/{self.name}"

    @cached_property
    def tensors(self):
        found = load_file(self.golden).items()
        return {k.removeprefix(self.prefix): v for k, v in found if k.startswith(self.prefix)}

    @property
    def pcm(self):
        """The golden waveform as 16-bit samples, not yet rounded: a reply is within 1 of it."""
        return np.clip(self.tensors["waveform"] * 32768, -32768, 32767)

    @property
    def clip_path(self):
        name = self.request.get("ref_audio")
        return name and FIXTURES / self.checkpoint.family / name

    @property
    def clip_samples(self):
        return _samples(self.clip_path)

    @property
    def references(self):
        """The clip's path and the transcript of each speaker of a dialogue."""
        root, given = FIXTURES / self.checkpoint.family, self.request.get("references", ())
        return [(root / each["audio_path"], each["text"]) for each in given]

    @property
    def body(self):
        """For `POST /v1/audio/speech`."""
        body = {**self.request, "raw": True, "temperature": 0, "response_format": "pcm"}
        body["input"] = body.pop("text")
        if self.clip_path:
            body["ref_audio"] = _uri(self.clip_path)
        if self.references:
            body["references"] = [{"audio_path": _uri(p), "text": t} for p, t in self.references]
        return body

    def script(self, clip=None, speakers=()):
        request = self.request
        language = request.get("language", "auto").lower()
        return Script(
            request["text"],
            voice=request.get("voice", "").lower() or None,
            language=LANGUAGES.get(language, language),
            instructions=request.get("instructions"),
            clip=clip,
            ref_text=None if request.get("x_vector_only_mode") else request.get("ref_text"),
            speakers=tuple(speakers),
            non_streaming_mode=request.get("non_streaming_mode"),
            duration_tokens=request.get("duration_tokens"),
        )

    def job(self, prompter, encode=None, **options):
        """The greedy job; `encode` turns samples into an `EncodedClip`."""
        clip = encode(self.clip_samples) if self.clip_path else None
        speakers = [SpeakerClip(encode(_samples(path)), text) for path, text in self.references]
        if speakers:
            clip = encode(np.concatenate([_samples(path) for path, _ in self.references]))
        defaults = prompter.capabilities.sampling
        penalty = self.request.get("repetition_penalty", defaults.main.repetition_penalty)
        greedy = Sampling(
            replace(defaults.main, temperature=0, repetition_penalty=penalty),
            replace(defaults.secondary, temperature=0),
        )
        steps = self.request.get("max_new_tokens", 1000)
        return Job(prompter.prompt(self.script(clip, speakers)), greedy, steps, **options)


def _samples(path):
    with wave.open(str(path)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return pcm.reshape(-1, file.getnchannels()).astype(np.float32).mean(1) / 32768


def _uri(path):
    return f"data:audio/wav;base64,{b64encode(path.read_bytes()).decode()}"


def _family(family):
    root = FIXTURES / family
    for case in json.loads((root / "cases.json").read_text())["cases"]:
        codec = root / case["codec"] if "codec" in case else None
        checkpoint = Checkpoint(family, root / case["checkpoint"], codec)
        yield Case(case["name"], checkpoint, case["request"], root / case["golden"])


def _demo():
    kept = ("text", "language", "non_streaming_mode", "repetition_penalty", "max_new_tokens")
    for case in json.loads((FIXTURES / "demo/golden.json").read_text())["cases"]:
        request = {"voice": case["request"]["speaker"], **{k: case["request"][k] for k in kept}}
        golden = FIXTURES / "demo/golden.safetensors"
        yield Case(case["name"], DEMO, request, golden, prefix=f"{case['name']}.")


DEMO = Checkpoint("qwen3-tts", hub.DEMO)
CASES = [*_family("qwen3-tts"), *_demo(), *_family("moss-tts"), *_family("higgs-tts")]
CHECKPOINTS = list(dict.fromkeys(case.checkpoint for case in CASES))


def cases_of(family):
    return [case for case in CASES if case.checkpoint.family == family]
