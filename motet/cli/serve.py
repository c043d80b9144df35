"""`motet serve`: hold one model and answer over HTTP and WebSockets."""

import dataclasses
from typing import Annotated

import typer

from motet.cli.options import DEFAULT_VOICES_DIR, VoicesDir, engine_flags
from motet.engine.settings import Settings


@engine_flags
def serve(
    settings: Settings,
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
    host: Annotated[
        str, typer.Option(envvar="MOTET_HOST", help="0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="MOTET_PORT", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="MOTET_API_KEY", help="The key that clients must send.")
    ] = None,
    voices_dir: VoicesDir = DEFAULT_VOICES_DIR,
) -> None:
    """Serve a model over HTTP and WebSockets."""
    from motet.server.process import run

    if name is not None:
        settings = dataclasses.replace(settings, model=name)
    run(settings, host, port, api_key, voices_dir)
