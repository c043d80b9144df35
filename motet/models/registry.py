"""The families that motet serves, and the way from a name to one of their checkpoints.

A family is a package with two modules: `prompt`, whose `prompter(source)` needs no torch, and
`model`, whose `load(source, placement, codec_placement, open_weights)` gives a `Loaded`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from motet.errors import StartupError
from motet.models import hub
from motet.models.prompt import Prompter
from motet.models.source import Source, read_json


@dataclass(frozen=True)
class Family:
    package: str
    codec: str | None = None
    """The hub name of its codec, if that is published apart."""


FAMILIES = {  # by the `model_type` in config.json
    "qwen3_tts": Family("qwen3_tts"),
    "moss_tts_delay": Family("moss_tts", codec="OpenMOSS-Team/MOSS-Audio-Tokenizer"),
    "higgs_multimodal_qwen3": Family("higgs_tts"),
}


def find(model: str, codec: str | None = None, name: str | None = None) -> Source:
    """Locate a checkpoint, downloading it only once its architecture is known to be served."""
    config = read_json(hub.locate(model, ["config.json"]) / "config.json")
    model_type = str(config.get("model_type")) if isinstance(config, dict) else "None"
    if model_type not in FAMILIES:
        raise StartupError(
            f"{model} has the architecture '{model_type}', which motet does not serve. "
            f"Supported: {', '.join(FAMILIES)}."
        )
    default_codec = FAMILIES[model_type].codec
    if codec and not default_codec:
        raise StartupError(f"{model} holds its own codec: leave --codec out.")
    codec_folder = hub.locate(codec or default_codec) if default_codec else None
    return Source(name or hub.name_of(model), model_type, hub.locate(model), codec_folder)


def module(source: Source, name: str) -> ModuleType:
    return import_module(f"motet.models.{FAMILIES[source.model_type].package}.{name}")


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Explains a key that a family looks for in a config and does not find."""
    try:
        yield
    except KeyError as key:
        raise StartupError(
            f"The config of {source.name} lacks {key}: is the checkpoint complete?"
        ) from key


def prompter(source: Source) -> Prompter:
    with reading(source):
        found: Prompter = module(source, "prompt").prompter(source)
    return found
