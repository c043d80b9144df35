"""`motet batch`: a file of rows into a folder of audio files, with no server."""

import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from motet.cli.options import DEFAULT_VOICES_DIR, VoicesDir, engine_flags, speech_flags
from motet.engine.settings import Settings

if TYPE_CHECKING:
    from rich.progress import Progress

    from motet.library.batch.folder import Tally

_LOG_EVERY = 10.0  # Seconds between lines of progress, where there is no terminal for a bar.


@engine_flags
@speech_flags
def batch(
    rows: Annotated[
        Path,
        typer.Argument(help="JSON Lines or CSV. A row has input, and may have id and any field."),
    ],
    *,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", file_okay=False, help="The folder for files and manifest."),
    ],
    format: Annotated[str, typer.Option(help="For rows that have no response_format.")] = "wav",
    encoding: Annotated[str, typer.Option(help="The text encoding of the rows.")] = "utf-8",
    voices_dir: VoicesDir = DEFAULT_VOICES_DIR,
    fields: dict[str, Any],
    settings: Settings,
) -> None:
    """Speak each row of a file into an audio file. Run it again to make only what is missing."""
    import uvloop
    from rich.console import Console
    from rich.progress import Progress

    from motet.library import files
    from motet.library.batch.folder import MANIFEST
    from motet.library.batch.job import run_batch
    from motet.library.batch.pool import WorkerPool
    from motet.library.batch.reading import read_records
    from motet.library.batch.rows import BatchOptions, RowParser

    files.check_not_input(output / MANIFEST, rows)
    options = BatchOptions(fields | {"response_format": format}, rows.parent, settings, voices_dir)
    parser = RowParser(options)
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        display = _Display(progress)
        records = read_records(rows, encoding)
        tally = uvloop.run(run_batch(records, parser, output, WorkerPool(options), display))
    display.conclude(tally, output / MANIFEST)
    if tally.failed:
        raise typer.Exit(1)


class _Display:
    """Shows a batch's progress and the time left: as a bar in a terminal, and as lines in a log."""

    def __init__(self, progress: "Progress") -> None:
        self._progress = progress
        self._say = progress.console.print
        self._rows = self._characters = 0
        self._audio_seconds = 0.0
        self._began = self._logged = self._ended = 0.0

    def on_bad_row(self, line: int, error: str) -> None:
        self._say(f"Line {line}: {error}")

    def on_planned(self, tally: "Tally", ignored: set[str]) -> None:
        self._plan = tally
        if ignored:
            self._say(f"Ignored, as they are not fields: {', '.join(map(repr, sorted(ignored)))}.")
        if tally.to_do:
            self._say(f"Rows to make: {tally.to_do:,}. Already made: {tally.done:,}.")

    def on_started(self) -> None:
        self._task = self._progress.add_task("Speaking", total=self._plan.characters_to_do)
        self._began = self._logged = time.monotonic()

    def on_finished_row(self, characters: int, audio_seconds: float) -> None:
        self._rows += 1
        self._characters += characters
        self._audio_seconds += audio_seconds
        self._ended = now = time.monotonic()
        count = f"{self._rows:,} of {self._plan.to_do:,} rows"
        self._progress.update(self._task, description=count, completed=self._characters)
        if self._progress.disable and now - self._logged >= _LOG_EVERY:
            self._logged = now
            left = (now - self._began) * (self._plan.characters_to_do / self._characters - 1)
            self._say(f"{count}, about {timedelta(seconds=round(left))} left")

    def conclude(self, tally: "Tally", manifest: Path) -> None:
        if made := tally.done - self._plan.done:
            seconds = self._ended - self._began
            self._say(
                f"Files made: {made:,}, with {self._audio_seconds:,.1f} s of audio, in "
                f"{seconds:,.1f} s ({self._audio_seconds / seconds:,.1f} audio s/s)."
            )
        if tally.cut_short:
            self._say(f"Files that may be incomplete: {tally.cut_short:,}. See 'finish_reason'.")
        self._say(f"Rows done: {tally.done:,}. Failed: {tally.failed:,}. They are in {manifest}.")
