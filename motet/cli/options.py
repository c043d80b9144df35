"""The flags that several commands share. Each of the engine's is also a `MOTET_*` variable."""

import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from motet.engine.settings import Settings
from motet.errors import MotetError, RequestError
from motet.voices import folder

_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "model": {"help": "A name from `motet models`, a hub name[@revision], or a folder."},
    "codec": {"help": "The codec's hub name or folder, for a family that keeps it apart."},
    "device": {"help": "Where the model runs."},
    "dtype": {"help": "'auto' is bfloat16 on GPUs that have it, and float32 elsewhere."},
    "codec_dtype": {"help": "'auto' follows --dtype."},
    "quantize": {"help": "Store the weights in 8 bits: 'fp8' on a GPU, or 'int8' on a CPU."},
    "attention": {"help": "The attention back end."},
    "max_streams": {"help": "Generations at once.", "show_default": "as many as fit", "min": 1},
    "max_queue": {"help": "Requests that may wait for a slot.", "min": 0},
    "kv_cache_tokens": {
        "help": "Positions in the KV cache.",
        "show_default": "from the memory that is left",
        "min": 1,
    },
    "gpu_memory": {
        "help": "The most GPU memory that the process may hold, in GB.",
        "show_default": "90% of what is free",
        "min": 0,
    },
    "kernels": {"help": "'auto' takes the fast kernels where they can run, else plain torch."},
    "threads": {
        "help": "The threads that run the model on a CPU.",
        "show_default": "the usable cores",
        "min": 1,
    },
    "offload": {
        "help": "Keep the text embedding and the clip encoder in the host's memory. "
        "'auto' does so when the GPU's is short."
    },
    "served_name": {
        "help": "What the API calls the (first) model.",
        "show_default": "its own name",
    },
}

VoicesDir = Annotated[
    Path, typer.Option(envvar="MOTET_VOICES_DIR", help="The folder of stored voices.")
]
DEFAULT_VOICES_DIR = folder.DEFAULT_PATH
Pronunciations = Annotated[
    Path | None,
    typer.Option(
        envvar="MOTET_PRONUNCIATIONS",
        metavar="FILE",
        help='A JSON object of words and how to say them, such as {"nginx": "engine x"}.',
    ),
]


def read_pronunciations(path: Path | None) -> dict[str, str] | None:
    if path is None:
        return None
    from motet.library import files
    from motet.speech.request import Options

    try:
        return Options.parse({"pronunciations": json.loads(files.read_bytes(path))}).pronunciations
    except (ValueError, RequestError) as error:
        raise MotetError(f"{path} is not a JSON object of pronunciations. {error}") from None


def _speech_fields(
    *,
    voice: Annotated[str | None, typer.Option(help="A preset or a stored voice.")] = None,
    clip: Annotated[Path | None, typer.Option(help="A recording of 1 to 30 s to clone.")] = None,
    transcript: Annotated[str | None, typer.Option(help="What is said in the clip.")] = None,
    language: Annotated[str | None, typer.Option(help="An English name or ISO code.")] = None,
    instructions: Annotated[
        str | None, typer.Option(help="The style. VoiceDesign adds it to the voice's description.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats a result.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    speed: Annotated[
        float | None, typer.Option(help="Tempo, 0.25 to 4, at unchanged pitch.", show_default="1")
    ] = None,
    volume: Annotated[
        float | None, typer.Option(help="A factor on the amplitude, 0.1 to 4.", show_default="1")
    ] = None,
    bit_rate: Annotated[int | None, typer.Option(help="In bit/s, for MP3, Opus and AAC.")] = None,
    sample_rate: Annotated[int | None, typer.Option(help="In Hz.", show_default="24000")] = None,
    text_format: Annotated[
        str | None, typer.Option(help="'plain' reads no markup.", show_default="markdown")
    ] = None,
    pronunciations: Pronunciations = None,
) -> dict[str, Any]:
    """Turn the flags that say how a text is spoken into request fields. None means not given."""
    if transcript and not clip:
        raise MotetError("--transcript needs --clip.")
    return {
        "voice": voice,
        "ref_audio": clip,
        "ref_text": transcript,
        "language": language,
        "instructions": instructions,
        "seed": seed,
        "temperature": temperature,
        "speed": speed,
        "volume": volume,
        "bit_rate": bit_rate,
        "sample_rate": sample_rate,
        "text_format": text_format,
        "pronunciations": read_pronunciations(pronunciations),
    }


def speech_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `fields` parameter with the flags that say how a text is spoken."""
    flags = list(inspect.signature(_speech_fields).parameters.values())
    return _with_flags(command, "fields", flags, _speech_fields)


def engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `settings` parameter with the flags for the fields of `Settings`."""
    types = typing.get_type_hints(Settings)
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[types[field.name], _flag(field.name)],
        )
        for field in dataclasses.fields(Settings)
        if field.name in _ENGINE_FLAGS
    ]
    return _with_flags(command, "settings", flags, Settings)


def _with_flags(
    command: Callable[..., None],
    name: str,
    flags: list[inspect.Parameter],
    build: Callable[..., object],
) -> Callable[..., None]:
    """Give a command `flags` in place of its parameter `name`, which `build` makes from them."""
    own = [p for p in inspect.signature(command).parameters.values() if p.name != name]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        value = build(**{flag.name: arguments.pop(flag.name) for flag in flags})
        command(**{name: value}, **arguments)

    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
    return run


def _flag(name: str) -> Any:
    variable = f"MOTET_{name.upper()}"
    return typer.Option(envvar=variable, rich_help_panel="Engine", **_ENGINE_FLAGS[name])
