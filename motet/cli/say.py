"""`motet say`: a text into an audio file, with no server."""

import dataclasses
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from motet.cli.options import DEFAULT_VOICES_DIR, VoicesDir, engine_flags, speech_flags
from motet.engine.settings import Settings
from motet.errors import MotetError

_STANDARD = Path("-")


@engine_flags
@speech_flags
def say(
    text: Annotated[
        str | None, typer.Argument(help="What to say. '-', or none, reads standard input.")
    ] = None,
    *,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="Its extension gives the format. '-' is standard output."
        ),
    ] = Path("speech.wav"),
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="A text file to read, of any length.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="The text encoding of the input.")] = "utf-8",
    format: Annotated[str | None, typer.Option(help="Overrides the extension.")] = None,
    subtitles: Annotated[
        Path | None, typer.Option(help="Also write subtitles, to this .srt or .vtt file.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the segments as JSON, and load no model.")
    ] = False,
    voices_dir: VoicesDir = DEFAULT_VOICES_DIR,
    fields: dict[str, Any],
    settings: Settings,
) -> None:
    """Speak a text, a text file or standard input into an audio file."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    from motet.library import files
    from motet.library.asynchronous import parse_options
    from motet.library.blocking import Synthesizer
    from motet.library.subtitles import format_of, render

    if dry_run:
        _print_preview(_read(text, file, encoding), fields, voices_dir, settings)
        return
    piped = output == _STANDARD
    if piped and sys.stdout.isatty():
        raise MotetError("Audio would be written to the terminal. Name a file with --output.")
    if not piped:
        files.check_not_input(output, fields["ref_audio"], file, "/dev/stdin")
    fields["response_format"] = format or ("wav" if piped else files.format_of(output))
    if subtitles:
        files.check_not_input(subtitles, fields["ref_audio"], file, "/dev/stdin")
        if subtitles.resolve() == output.resolve():
            raise MotetError("--subtitles and --output name the same file. Change one of them.")
        subtitle_format, fields["word_timestamps"] = format_of(subtitles), True
    # Whatever can be refused without the model is refused before it is loaded.
    options = parse_options(fields).model_dump(exclude_unset=True)
    words = _read(text, file, encoding)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with (
        files.replacing(subtitles) if subtitles else nullcontext() as subtitle_file,
        nullcontext(sys.stdout.buffer) if piped else files.replacing(output) as audio,
        Synthesizer(voices_dir=voices_dir, **dataclasses.asdict(settings)) as synthesizer,
        Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as progress,
    ):
        task = progress.add_task("Speaking", total=1)

        def show(done: float) -> None:
            before = progress.tasks[0].completed
            if progress.disable and done < 1 and int(10 * done) > int(10 * before):
                typer.echo(f"Speaking: {done:.0%}", err=True)  # a log cannot show a bar
            progress.update(task, completed=done)

        report = synthesizer.save(words, audio, progress=show, **options)
        if subtitle_file:
            subtitle_file.write(render(report.words or [], subtitle_format).encode())
    if report.ignored:
        typer.echo("This model has no use for --transcript, so it was ignored.", err=True)
    for sentence in report.lost_text:
        typer.echo(f"The model left out words of {sentence!r}. Try another --seed.", err=True)
    if report.finish_reason != "stop" and not report.lost_text:
        why = "did not stop" if report.finish_reason == "guard" else "ran out of context"
        typer.echo(f"Part of the speech {why}, and was cut. Try another --seed.", err=True)
    place = "standard output" if piped else output
    typer.echo(f"Wrote {report.seconds:,.1f} s to {place} (seed {report.seed}).", err=True)


def _print_preview(text: str, fields: dict[str, Any], voices_dir: Path, settings: Settings) -> None:
    import asyncio

    from motet.library.asynchronous import AsyncSynthesizer

    synthesizer = AsyncSynthesizer(voices_dir=voices_dir, **dataclasses.asdict(settings))
    preview = asyncio.run(synthesizer.preview(text, **fields))
    typer.echo(preview.model_dump_json(indent=2, exclude_none=True).encode())


def _read(text: str | None, file: Path | None, encoding: str) -> str:
    from motet.library import files
    from motet.text.unwrap import unwrap

    if text is not None and file is not None:
        raise MotetError("Give a text or --file, not both.")
    if file not in (None, _STANDARD):
        text = unwrap(files.decode_text(files.read_bytes(file), encoding, str(file)))
    elif text is None and file is None and sys.stdin.isatty():
        raise MotetError("Give a text, a file with --file, or pipe the text in.")
    elif text is None or text == "-":
        text = unwrap(files.decode_text(sys.stdin.buffer.read(), encoding, "The input"))
    elif os.path.isfile(text):  # noqa: PTH113 (a Path raises for a long text)
        typer.echo(f"Speaking the file's name. To read the file, use --file {text}", err=True)
    if not text.strip():
        raise MotetError("There is no text to speak.")
    return text
