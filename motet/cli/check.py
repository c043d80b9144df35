"""`motet check`: find out whether a checkpoint speaks correctly on this machine."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from motet.cli.options import engine_flags
from motet.engine.settings import Settings
from motet.errors import MotetError


@engine_flags
def check(
    settings: Settings,
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A folder for the audio.", show_default="a new temporary one"
        ),
    ] = None,
) -> None:
    """Check that a model speaks correctly on this machine, and print a report."""
    from motet.check.procedure import Check

    if name is not None:
        settings = dataclasses.replace(settings, model=name)
    folder = output or Path(tempfile.mkdtemp(prefix="motet-check-"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MotetError(f"Cannot make the folder {folder}: {error.strerror}.") from error

    procedure = Check(settings, folder, show=lambda line: typer.echo(line, err=True))
    procedure.run()
    typer.echo(f"\nThe audio is in {folder}. For a bug report, paste this block:\n", err=True)
    typer.echo("\n".join(["```text", *procedure.lines, "```"]))
    raise typer.Exit(int(procedure.failed))
