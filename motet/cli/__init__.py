"""The `motet` command. Each subcommand imports its machinery only when it runs."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from motet.cli import voices
from motet.cli.batch import batch
from motet.cli.bench import bench, bench_checkpoint, bench_suite
from motet.cli.check import check
from motet.cli.models import models
from motet.cli.say import say
from motet.cli.serve import serve
from motet.errors import MotetError, refuse_windows

app = typer.Typer(
    help="A fast streaming text-to-speech server for Qwen3-TTS, MOSS-TTS and Higgs Audio.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(say)
app.command()(batch)
app.add_typer(voices.app, name="voices")
app.command()(models)
app.command()(check)
for benchmark in (bench, bench_suite, bench_checkpoint):
    app.command(rich_help_panel="Benchmarks")(benchmark)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"motet {metadata.version('motet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    """Typer takes the options that come before a command from this function."""


def main() -> None:
    try:
        refuse_windows()
        app(prog_name="motet")
    except MotetError as error:
        sys.exit(f"motet: {error}")
