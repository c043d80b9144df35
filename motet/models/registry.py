"""Lists the families that motet serves, and finds a checkpoint from its name.

A family is a package with three modules. `config.check(source)` refuses what the family cannot
serve, from its configs alone. `prompt.prompter(source)` needs no torch either.
`model.load(source, placement, codec_placement, open_weights)` gives a `Loaded`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from motet.errors import StartupError
from motet.models import hub
from motet.models.prompt import Prompter
from motet.models.source import Source, read_json, weight_files


@dataclass(frozen=True)
class Family:
    package: str
    files: tuple[str, ...] = ("tokenizer.json",)
    """What a complete checkpoint holds, beside its config and its weights."""
    codec: str | None = None
    """The hub name of its codec, if that is published apart."""


_QWEN_FILES = (
    *("generation_config.json", "vocab.json", "merges.txt"),
    *("speech_tokenizer/config.json", "speech_tokenizer/model.safetensors"),
)
FAMILIES = {  # by the `model_type` in config.json
    "qwen3_tts": Family("qwen3_tts", _QWEN_FILES),
    "moss_tts_delay": Family("moss_tts", codec="OpenMOSS-Team/MOSS-Audio-Tokenizer"),
    "higgs_multimodal_qwen3": Family("higgs_tts"),
}


def check(model: str, codec: str | None = None) -> None:
    """Refuse a checkpoint that motet cannot serve. Only its configs are downloaded."""
    _locate(model, codec, hub.name_of(model), hub.CONFIG_FILES)


def find(model: str, codec: str | None = None, name: str | None = None) -> Source:
    """Locate a checkpoint, and download what is missing of it. `name` renames it."""
    return _locate(model, codec, name or hub.name_of(model), hub.CHECKPOINT_FILES)


def check_all(models: Sequence[str], codec: str | None = None) -> list[str | None]:
    """Do as `check` does for each model, and return the `codec` that each should be given.

    Only the models whose family publishes its codec separately are given `codec`.
    """
    codecs: list[str | None] = [codec] * len(models)
    if codec and len(models) > 1:
        folders = (hub.locate(model, hub.CONFIG_FILES, _is_complete) for model in models)
        families = [FAMILIES.get(_model_type(folder)) for folder in folders]
        if any(family and family.codec for family in families):
            codecs = [codec if family and family.codec else None for family in families]
    for model, own in zip(models, codecs, strict=True):
        check(model, own)
    return codecs


def find_without_weights(model: str, codec: str | None = None) -> Source:
    """Locate what a prompter needs of a checkpoint. No weights are downloaded."""
    return _locate(model, codec, hub.name_of(model), ("*.json", "*.txt"))


def _locate(model: str, codec: str | None, name: str, patterns: Sequence[str]) -> Source:
    folder = hub.locate(model, patterns, _is_complete)
    if not (folder / "config.json").is_file():
        _explain_training_output(model, folder)
    if (model_type := _model_type(folder)) not in FAMILIES:
        raise StartupError(
            f"{model} has the architecture '{model_type}', which motet does not serve. "
            f"Supported: {', '.join(FAMILIES)}."
        )
    default_codec = FAMILIES[model_type].codec
    if codec and not default_codec:
        raise StartupError(f"{model} holds its own codec: leave --codec out.")
    codec_folder = None
    if default_codec:
        codec_folder = hub.locate(codec or default_codec, patterns, _is_complete)
    source = Source(name, model_type, folder, codec_folder)
    with reading(source):
        module(source, "config").check(source)
    return source


def _model_type(folder: Path) -> str:
    config = read_json(folder / "config.json")
    return str(config.get("model_type") if isinstance(config, dict) else None)


def _is_complete(folder: Path) -> bool:
    """A file appears in the hub's cache only when it is whole, so its presence is enough."""
    family = FAMILIES.get(_model_type(folder))  # A codec has none.
    others = (folder / name for name in (family.files if family else ()))
    return all(path.is_file() for path in (*weight_files(folder), *others))


def _explain_training_output(model: str, folder: Path) -> None:
    """Recognise the two kinds of folder that training leaves and that are not checkpoints."""
    if (folder / "adapter_config.json").is_file():
        raise StartupError(
            f"{model} is a LoRA adapter. Merge it into its base model (PEFT's merge_and_unload), "
            "save the result beside the base model's other files, and serve that folder."
        )
    inner = (path.parent for path in folder.glob("*/config.json"))
    if checkpoints := [path for path in inner if path.name != "speech_tokenizer"]:
        newest = max(checkpoints, key=lambda path: path.stat().st_mtime)
        raise StartupError(
            f"{model} is not a checkpoint, but holds some. Name one of them, such as {newest}."
        )


def module(source: Source, name: str) -> ModuleType:
    return import_module(f"motet.models.{FAMILIES[source.model_type].package}.{name}")


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn a key that is missing from a config into an error that names it."""
    try:
        yield
    except KeyError as key:
        raise StartupError(
            f"The config of {source.name} lacks {key}. Download the checkpoint again, or compare "
            "its config with the published model's."
        ) from key


def prompter(source: Source) -> Prompter:
    with reading(source):
        found: Prompter = module(source, "prompt").prompter(source)
    return found
