"""The `motet` command. Each subcommand imports its machinery only when it runs."""

import sys

import typer

from motet.cli import voices
from motet.cli.bench import bench, bench_checkpoint, bench_suite
from motet.cli.say import say
from motet.cli.serve import serve
from motet.errors import MotetError

app = typer.Typer(
    help="A fast streaming text-to-speech server for Qwen3-TTS, MOSS-TTS and Higgs Audio.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(say)
app.add_typer(voices.app, name="voices")
app.command()(bench)
app.command()(bench_suite)
app.command()(bench_checkpoint)


def main() -> None:
    try:
        app(prog_name="motet")
    except MotetError as error:
        sys.exit(f"motet: {error}")
