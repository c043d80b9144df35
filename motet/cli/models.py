"""`motet models`: list the checkpoints that motet serves."""

import typer

from motet.models.catalog import ENTRIES


def models() -> None:
    """List the supported models, with what each can do and needs."""
    rows = [("NAME", "VOICES", "GPU", "DOWNLOAD", "LICENCE", "HUB NAME")]
    for entry in ENTRIES:
        sizes = f"{entry.gpu_gb:g} GB", f"{entry.download_gb:g} GB"
        rows.append((entry.short_name, entry.voices, *sizes, entry.licence, entry.hub_name))
    rows.append(("demo", "1 preset, English", "none", "bundled", "Apache-2.0", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    typer.echo(
        "\nGPU is the memory that serves a few listeners. More memory serves more of them.\n"
        "Start one with `motet serve NAME`. A fine-tune of any of these is served from its folder."
    )
