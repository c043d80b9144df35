"""`motet serve`: hold one or more models, and answer over HTTP and WebSockets."""

import dataclasses
import os
from typing import Annotated

import typer

from motet.cli.options import (
    DEFAULT_VOICES_DIR,
    Pronunciations,
    VoicesDir,
    engine_flags,
    read_pronunciations,
)
from motet.engine.settings import Settings


@engine_flags
def serve(
    settings: Settings,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="The same as --model. Several share the device."),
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
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            envvar="MOTET_ALLOW_ORIGIN",
            metavar="ORIGIN",
            help="A web page or extension that may use a server with no key. Repeatable.",
        ),
    ] = None,
    published_on: Annotated[
        str | None,
        typer.Option(
            envvar="MOTET_PUBLISHED_ON",
            metavar="HOST:PORT",
            help="Where a container's port is published. On loopback, host names are checked.",
        ),
    ] = None,
    voices_dir: VoicesDir = DEFAULT_VOICES_DIR,
    pronunciations: Pronunciations = None,
    workers: Annotated[
        int | None,
        typer.Option(
            envvar="MOTET_WORKERS",
            min=1,
            help="Processes that serve clients and encode their audio.",
            show_default="from the cores and the device",
        ),
    ] = None,
    idle_unload: Annotated[
        float | None,
        typer.Option(
            envvar="MOTET_IDLE_UNLOAD",
            metavar="SECONDS",
            min=1,
            help="Free the model's memory after this long without work. A request loads it again.",
            show_default="never",
        ),
    ] = None,
) -> None:
    """Serve one or more models over HTTP and WebSockets."""
    from motet.server.access import Access
    from motet.server.options import ServerOptions
    from motet.server.processes.supervisor import run

    if names:
        settings = dataclasses.replace(settings, model=names[0], more_models=tuple(names[1:]))
    if api_key is None:
        api_key = os.environ.get("MOTET_API_KEY")  # click hides an empty key, which must be refused
    access = Access.from_options(host, api_key, allow_origin or [], published_on)
    entries = read_pronunciations(pronunciations) or {}
    run(ServerOptions(settings, host, port, access, voices_dir, workers, idle_unload, entries))
