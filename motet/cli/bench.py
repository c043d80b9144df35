"""`motet bench` and its companions."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

_LEVELS_HELP = (
    "Separated by commas. r10 is 10 Poisson requests a second; c64 is 64 clients back to back. "
    "Add @cached or @fresh to clone a clip, and :WARMUP:WINDOW in seconds. "
    "Levels joined by + follow each other with no pause."
)
Processes = Annotated[
    int | None, typer.Option(min=1, max=256, help="Client processes.", show_default="cores / 4")
]
Seed = Annotated[int, typer.Option(min=0, help="Fixes arrival times and the order of texts.")]


def _writable(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


def _json_object(text: str) -> dict[str, object]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--body") from error
    if not isinstance(fields, dict):
        raise typer.BadParameter("it must be a JSON object", param_hint="--body")
    return fields


def bench(
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    levels: Annotated[str, typer.Option(help=_LEVELS_HELP)] = "c1,r1,r10",
    warmup: Annotated[float, typer.Option(min=0, help="Seconds before each window.")] = 5,
    window: Annotated[float, typer.Option(min=0, help="Seconds measured at each level.")] = 30,
    body: Annotated[
        str, typer.Option(help="JSON with more request fields; null takes a field out.")
    ] = "{}",
    frame_rate: Annotated[
        float | None,
        typer.Option(min=1, help="Force lengths, for a model with so many frames a second."),
    ] = None,
    extra_steps: Annotated[
        int, typer.Option(min=0, help="Steps that a forced length takes beyond its frames.")
    ] = 0,
    discard_ms: Annotated[
        float, typer.Option(min=0, help="Treat the start of each stream as never sent.")
    ] = 0,
    sample_rate: Annotated[
        int, typer.Option(min=1000, help="Assumed when a response does not state it.")
    ] = 24_000,
    limit_ms: Annotated[
        float, typer.Option(min=1, help="The p95 first audio that capacity allows.")
    ] = 100,
    json_path: Annotated[
        Path | None,
        typer.Option("--json", dir_okay=False, callback=_writable, help="Write the figures here."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=_writable, help="Draw latency against load here."),
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds allowed a request.")] = 60,
    processes: Processes = None,
    seed: Seed = 0,
) -> None:
    """Load-test any OpenAI-style speech server."""
    from rich.console import Console

    from motet.bench.client import Target
    from motet.bench.levels import parse_levels
    from motet.bench.load import Load, LoadGenerator, default_processes
    from motet.bench.report import Report
    from motet.bench.workload import Workload

    chains = parse_levels(levels, warmup, window)
    workload = Workload(_json_object(body), frame_rate, extra_steps, discard_ms / 1000, sample_rate)
    target = Target.parse(url, api_key)
    load = Load(target, workload, processes or default_processes(), timeout, seed)
    setup = {"workload": asdict(workload), "processes": load.processes, "seed": seed}
    report = Report(f"{target.host}:{target.port}", setup, limit_ms, json_path, plot)
    with LoadGenerator(load) as generator:
        generator.check(chains[0][0])
        report.measure(generator, chains, Console(highlight=False))
