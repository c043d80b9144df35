"""`motet voices`: the folder of stored voices. Running servers see each change at once."""

import asyncio
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from motet.cli.options import DEFAULT_VOICES_DIR, VoicesDir, read_pronunciations
from motet.errors import MotetError

if TYPE_CHECKING:
    from motet.voices.catalog import SpeakOnce, Voices

app = typer.Typer(help="Create, list, get and delete stored voices.", no_args_is_help=True)

_DESIGNER = "qwen-1.7b-design"

Name = Annotated[str, typer.Argument(help="The voice's name.")]
Model = Annotated[
    str | None,
    typer.Option(envvar="MOTET_MODEL", help="Add this model's presets, and check against it."),
]
Codec = Annotated[str | None, typer.Option(envvar="MOTET_CODEC", help="The codec of --model.")]


def _setting(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Settings, for requests that do not give them")


@app.command()
def create(
    name: Name,
    clip: Annotated[Path | None, typer.Option(help="A recording of 1 to 30 s to clone.")] = None,
    transcript: Annotated[
        str | None, typer.Option(help="What the clip says, or is to say.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="A description, for VoiceDesign.")] = None,
    keep_speaker: Annotated[
        bool,
        typer.Option(
            "--keep-speaker",
            help=f"Speak the --prompt once with --model ({_DESIGNER}), and store that as a clip.",
        ),
    ] = False,
    preset: Annotated[str | None, typer.Option(help="Make the name an alias of this one.")] = None,
    description: Annotated[str | None, typer.Option(help="A note on the speaker.")] = None,
    consent: Annotated[str | None, typer.Option(help="A record of the speaker's consent.")] = None,
    language: Annotated[str | None, _setting("An English name or ISO code.")] = None,
    instructions: Annotated[str | None, _setting("The style.")] = None,
    speed: Annotated[float | None, _setting("Tempo, 0.25 to 4.")] = None,
    volume: Annotated[float | None, _setting("A factor on the amplitude, 0.1 to 4.")] = None,
    pronunciations: Annotated[Path | None, _setting("A JSON file of how to say words.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite a different voice of this name.")
    ] = False,
    voices_dir: VoicesDir = DEFAULT_VOICES_DIR,
    model: Model = None,
    codec: Codec = None,
) -> None:
    """Store a voice from a --clip, a --prompt or a --preset."""
    from motet.audio.clips import MAX_CLIP_BYTES
    from motet.library.files import read_bytes

    if [clip, prompt, preset].count(None) != 2:
        raise typer.BadParameter("Give exactly one of --clip, --prompt and --preset.")
    if preset and not model:
        _check_preset(preset)
    if keep_speaker and not prompt:
        raise typer.BadParameter("--keep-speaker needs --prompt.")
    speak_once = partial(_speak_once, model or _DESIGNER, codec) if keep_speaker else None
    adding = _open(voices_dir, model, codec, speak_once).add(
        name,
        audio_sample=read_bytes(clip, MAX_CLIP_BYTES + 1) if clip else None,
        prompt=prompt,
        preset=preset,
        ref_text=transcript,
        speaker_description=description,
        consent=consent,
        settings={
            "language": language,
            "instructions": instructions,
            "speed": speed,
            "volume": volume,
            "pronunciations": read_pronunciations(pronunciations),
        },
        replace=replace,
    )
    typer.echo(f"Stored '{asyncio.run(adding).id}' in {voices_dir}.")


@app.command("list")
def list_(
    as_json: Annotated[bool, typer.Option("--json", help="As the HTTP API lists them.")] = False,
    voices_dir: VoicesDir = DEFAULT_VOICES_DIR,
    model: Model = None,
    codec: Codec = None,
) -> None:
    """List the stored voices."""
    from rich.console import Console
    from rich.table import Column, Table

    voices = asyncio.run(_open(voices_dir, model, codec).list())
    if as_json:
        _print_json({"object": "list", "voices": [voice.describe() for voice in voices]})
    elif not voices:
        typer.echo(f"There are no voices in {voices_dir}. --model lists a model's own.")
    else:
        table = Table(Column("Name", no_wrap=True), "Type", "Seconds", "About", box=None)
        for voice in voices:
            about = voice.speaker_description or voice.prompt or voice.ref_text or voice.preset
            printable = "".join(c if c.isprintable() else " " for c in about or "")
            table.add_row(voice.id, voice.type, str(voice.duration or ""), printable)
        Console(markup=False, emoji=False, highlight=False).print(table)


@app.command()
def get(
    name: Name, voices_dir: VoicesDir = DEFAULT_VOICES_DIR, model: Model = None, codec: Codec = None
) -> None:
    """Show everything that is stored with a voice, except its clip."""
    voice = asyncio.run(_open(voices_dir, model, codec).get(name))
    _print_json(
        voice.describe()
        | voice.model_dump(include={"prompt", "designed_from", "preset", "consent"})
    )


@app.command()
def delete(name: Name, voices_dir: VoicesDir = DEFAULT_VOICES_DIR) -> None:
    """Delete a stored voice."""
    typer.echo(f"Deleted '{asyncio.run(_open(voices_dir, None, None).delete(name))}'.")


def _check_preset(preset: str) -> None:
    """Catch a misspelling when no model is named, by the presets of the known checkpoints."""
    from motet.voices.catalog import nearest
    from motet.voices.kinds import KNOWN_PRESETS

    if preset.strip().lower() in KNOWN_PRESETS:
        return
    problem = f"No known model has the preset {preset!r}."
    if meant := nearest(preset, KNOWN_PRESETS):
        way_out = "If it is a preset of your own checkpoint, name that with --model."
        raise MotetError(f"{problem} Did you mean '{meant}'? {way_out}")
    typer.echo(f"{problem} The voice will speak only on a model that has it.", err=True)


async def _speak_once(
    model: str, codec: str | None, description: str, text: str | None, language: str | None
) -> tuple[bytes, str]:
    from motet.engine.client import Engine
    from motet.engine.settings import Settings
    from motet.speech.service import SpeechService
    from motet.voices.store import VoiceStore

    engine = Engine(Settings(model, codec, max_streams=1))
    await engine.start()
    try:
        service = SpeechService(engine, VoiceStore(None))
        return await service.speak_description(description, text, language)
    finally:
        await engine.close()


def _open(
    folder: Path, model: str | None, codec: str | None, speak_once: "SpeakOnce | None" = None
) -> "Voices":
    from motet.models import registry
    from motet.voices.catalog import Voices
    from motet.voices.store import VoiceStore

    capabilities = [registry.prompter(registry.find(model, codec)).capabilities] if model else []
    return Voices(VoiceStore(folder), *capabilities, speak_once=speak_once)


def _print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2, ensure_ascii=False))
