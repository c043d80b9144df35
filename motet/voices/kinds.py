"""Says which kinds of voice a checkpoint can use, and which published one has each kind."""

from motet.models.prompt import Capabilities
from motet.voices.voice import Voice

KNOWN_PRESETS = {
    **dict.fromkeys(("aiden", "dylan", "eric", "ono_anna", "ryan"), "qwen-1.7b"),
    **dict.fromkeys(("serena", "sohee", "uncle_fu", "vivian"), "qwen-1.7b"),
    "ada": "demo",
}
"""The presets of the published checkpoints, each with a checkpoint that has it."""
_PUBLISHED = {"audio_sample": "qwen-1.7b-base", "prompt": "qwen-1.7b-design"}


def takes(capabilities: Capabilities, type: str) -> bool:
    """Return whether the checkpoint can speak in any voice of this type."""
    if type == "audio_sample":
        return "ref_audio" in capabilities.supports
    return capabilities.designs_voices if type == "prompt" else bool(capabilities.voices)


def can_use(capabilities: Capabilities, voice: Voice) -> bool:
    return voice.preset in capabilities.voices if voice.preset else takes(capabilities, voice.type)


def who_could(type: str, preset: str | None = None) -> str:
    """Name a published checkpoint for this type of voice, in a sentence for an error."""
    return advise(_PUBLISHED.get(type) or KNOWN_PRESETS[preset or "ryan"])


def advise(model: str) -> str:
    return f"For this, load the checkpoint '{model}'."
