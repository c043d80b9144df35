"""The published checkpoints that motet serves, with their short names and what they need."""

from dataclasses import dataclass

SAFE_REAL_TIME_FACTOR = 0.8
"""A model is suggested only if its estimated speed leaves this much of a margin."""


@dataclass(frozen=True)
class Entry:
    short_name: str
    hub_name: str
    voices: str
    """The ways in which a request can choose the voice."""
    download_gb: float
    weights_gb: float
    """The bfloat16 weights that stay on the GPU even when memory is short."""
    gpu_gb: float
    """The `--gpu-memory` that serves a few listeners."""
    gb_read_per_second: float
    """The GB of bfloat16 weights that are read for a second of audio. It ranks models by speed."""
    licence: str = "Apache-2.0"

    @property
    def clones(self) -> bool:
        return "clip" in self.voices


_QWEN, _MOSS = "Qwen/Qwen3-TTS-12Hz", "OpenMOSS-Team/MOSS-TTS"
_HIGGS = "bosonai/higgs-audio-v3-tts-4b"
ENTRIES = (
    Entry("qwen-1.7b", f"{_QWEN}-1.7B-CustomVoice", "9 presets, with a style", 4.5, 3.6, 6.5, 65),
    Entry("qwen-1.7b-base", f"{_QWEN}-1.7B-Base", "a clip", 4.5, 3.6, 6.5, 65),
    Entry("qwen-1.7b-design", f"{_QWEN}-1.7B-VoiceDesign", "a description", 4.5, 3.6, 6.5, 65),
    Entry("qwen-0.6b", f"{_QWEN}-0.6B-CustomVoice", "9 presets", 2.5, 1.5, 4, 41),
    Entry("qwen-0.6b-base", f"{_QWEN}-0.6B-Base", "a clip", 2.5, 1.5, 4, 41),
    Entry("moss", f"{_MOSS}-v1.5", "a clip, or invented", 24.1, 16.4, 22.5, 180),
    Entry("moss-v1.0", _MOSS, "a clip, or invented", 24.1, 16.4, 22.5, 180),
    Entry("moss-design", "OpenMOSS-Team/MOSS-VoiceGenerator", "a description", 11.3, 4.6, 8, 45),
    Entry("moss-dialogue", f"{_MOSS}D-v1.0", "a clip for each speaker", 23.8, 16.1, 22.5, 180),
    Entry("higgs", _HIGGS, "a clip, or invented", 9.3, 7.3, 11, 183, licence="non-commercial"),
)


def entry(model: str) -> Entry | None:
    """Look a checkpoint up by its short name or its hub name. A revision is ignored."""
    name = model.partition("@")[0].lower()
    return next((e for e in ENTRIES if name in (e.short_name, e.hub_name.lower())), None)


def too_slow(model: str, real_time_factor: float) -> str:
    """Say that this machine cannot keep up with one listener, and name a model that would."""
    problem = (
        f"This machine needs about {real_time_factor:.1f} s for each second of audio, so even one "
        "listener will hear gaps. Whole files are not affected."
    )
    if model == "demo":
        return f"{problem} Give motet more CPU time, or a GPU."
    suggestion = "demo"
    if this := entry(model):
        most = SAFE_REAL_TIME_FACTOR / real_time_factor * this.gb_read_per_second
        fast = [other for other in ENTRIES if other.gb_read_per_second <= most]
        alike = [other for other in fast if other.clones == this.clones]
        suggestion = next((other.short_name for other in alike or fast), suggestion)
    return f"{problem} The model '{suggestion}' should be fast enough here."
