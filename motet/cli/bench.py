"""`motet bench` and its companions."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

import typer

_CHECKPOINTS = Path.home() / ".cache/motet/random"
_LEVELS_HELP = (
    "Separated by commas. r10 is 10 Poisson requests a second; c64 is 64 clients back to back. "
    "Add traits: a format (@mp3), a transport (@sse, @file, @socket, @realtime, @cartesia), "
    "a clip to clone (@cached, @fresh), a length (@sentences=5, @characters=20000) or a request "
    "field (@speed=1.1). Levels joined by / run together, and those joined by + follow each other "
    "with no pause. End with :WARMUP:WINDOW in seconds."
)
Processes = Annotated[
    int | None, typer.Option(min=1, max=256, help="Client processes.", show_default="cores / 4")
]
Checkpoint = Annotated[
    Literal[
        "qwen-1.7b",
        "qwen-0.6b",
        "qwen-1.7b-base",
        "qwen-0.6b-base",
        "qwen-1.7b-design",
        "higgs",
        "moss",
    ],
    typer.Argument(help="The model whose sizes the random weights have."),
]
Seed = Annotated[int, typer.Option(min=0, help="Fixes arrival times and the order of texts.")]
Repeats = Annotated[
    int, typer.Option(min=1, help="Run each load with this many seeds, and report the medians.")
]
Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds that a request may take.")]
ApiKey = Annotated[str | None, typer.Option(help="Sent as a bearer token.")]
ServerPid = Annotated[
    int | None,
    typer.Option(min=1, help="The running server's process id, to report its CPU use (Linux)."),
]
_DRAIN_HELP = "Seconds that streams may run on after a level, before the client hangs up."
_RAW_HELP = (
    "Force a sentence's length with 'raw', which skips the text stage and the guards. "
    "--no-raw uses 'frames_per_character', on motet's normal path."
)


def _writable(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


def _drawable(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("its name must end in .png, .svg or .pdf")
    return _writable(path)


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
        typer.Option(min=1, help="The model's frames a second. It forces the lengths."),
    ] = None,
    raw: Annotated[bool, typer.Option(help=_RAW_HELP)] = True,
    extra_steps: Annotated[
        int, typer.Option(min=0, help="Steps that a raw length takes beyond its frames.")
    ] = 0,
    discard_ms: Annotated[
        float, typer.Option(min=0, help="Treat the start of each stream as never sent.")
    ] = 0,
    sample_rate: Annotated[
        int, typer.Option(min=1000, help="The rate to assume if a response states none.")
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
        typer.Option(dir_okay=False, callback=_drawable, help="Draw latency against load here."),
    ] = None,
    api_key: ApiKey = None,
    timeout: Timeout = 60,
    drain: Annotated[
        float | None, typer.Option(min=0, help=_DRAIN_HELP, show_default="until they end")
    ] = None,
    server_pid: ServerPid = None,
    processes: Processes = None,
    seed: Seed = 0,
    repeats: Repeats = 1,
) -> None:
    """Load-test any OpenAI-style speech server."""
    from motet.bench.levels import parse_levels
    from motet.bench.load import Load, LoadGenerator, default_processes
    from motet.bench.report import Report
    from motet.bench.target import Target
    from motet.bench.workload import Workload

    chains = parse_levels(levels, warmup, window)
    fields = _json_object(body)
    workload = Workload(fields, frame_rate, extra_steps, discard_ms / 1000, sample_rate, raw)
    target = Target.parse(url, api_key)
    load = Load(target, workload, processes or default_processes(), timeout, seed, drain, repeats)
    setup = {
        "workload": asdict(workload),
        "processes": load.processes,
        "seed": seed,
        "repeats": repeats,
    }
    report = Report(f"{target.host}:{target.port}", setup, limit_ms, json_path, plot)
    with LoadGenerator(load) as generator:
        generator.check(*chains)
        for chain in chains:
            report.measure(generator, chain, server_pid=server_pid)
    report.finish()


def bench_checkpoint(
    name: Checkpoint, folder: Annotated[Path, typer.Argument(help="A folder to create.")]
) -> None:
    """Build a full-size checkpoint with random weights, for load tests."""
    from motet.bench.checkpoints.build import RECIPES, build

    typer.echo(f"Building {name} with random weights in {folder}")
    build(RECIPES[name](), folder)


def bench_suite(
    name: Checkpoint,
    flags: Annotated[
        list[str] | None, typer.Argument(help="After --, more flags for motet serve.")
    ] = None,
    quick: Annotated[bool, typer.Option(help="Fewer loads, and a few seconds of each.")] = False,
    only: Annotated[
        str | None,
        typer.Option(help="Run the loads with these names, separated by commas. * is a wildcard."),
    ] = None,
    list_loads: Annotated[
        bool, typer.Option("--list", help="Print the loads that would run, and start nothing.")
    ] = False,
    levels: Annotated[
        str | None, typer.Option(help=f"In place of the family's own. {_LEVELS_HELP}")
    ] = None,
    overload: Annotated[
        bool | None,
        typer.Option(
            help="End with three times the highest throughput seen, then a light load.",
            show_default="unless --levels or --only is given",
        ),
    ] = None,
    warmup: Annotated[
        float | None, typer.Option(min=0, help="Seconds before each window, for every load.")
    ] = None,
    window: Annotated[
        float | None, typer.Option(min=0.1, help="Seconds measured, for every load.")
    ] = None,
    drain: Annotated[
        float | None,
        typer.Option(min=0, help=_DRAIN_HELP, show_default="until they end; --quick sets a limit"),
    ] = None,
    raw: Annotated[bool, typer.Option(help=_RAW_HELP)] = False,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for figures, plot and log.")
    ] = Path("bench-results"),
    checkpoints: Annotated[
        Path, typer.Option(file_okay=False, help="Where random checkpoints are kept.")
    ] = _CHECKPOINTS,
    model: Annotated[
        str | None, typer.Option(help="Serve this checkpoint of the family, not a random one.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Measure this running server of the family, and start none.")
    ] = None,
    api_key: ApiKey = None,
    server_pid: ServerPid = None,
    timeout: Timeout = 60,
    processes: Processes = None,
    seed: Seed = 0,
    repeats: Repeats = 1,
) -> None:
    """Start a server on random weights, and measure a family's standard loads."""
    from motet.bench.levels import chain_name
    from motet.bench.load import Load, default_processes
    from motet.bench.server import free_target
    from motet.bench.suite import Run, random_checkpoint, serve_arguments
    from motet.bench.suites import SUITES, Schedule
    from motet.bench.target import Target

    if url and (model or flags):
        raise typer.BadParameter("it takes no --model and no server flags", param_hint="--url")
    suite = SUITES[name]
    schedule = Schedule.choose(
        suite,
        quick=quick,
        only=only,
        levels=levels,
        overload=overload,
        warmup=warmup,
        window=window,
    )
    if list_loads:
        for each in schedule.loads:
            last = each.chain[-1][0]
            typer.echo(f"{each.name:16} {chain_name(each.chain)}:{last.warmup:g}:{last.window:g}")
        return
    if url:
        target, arguments = Target.parse(url, api_key), None
    else:
        served = serve_arguments(model or random_checkpoint(name, checkpoints))
        target, arguments = free_target(), [*served, *(flags or [])]
    if drain is None and quick:
        drain = suite.quick_drain
    workload = replace(suite.workload, raw=raw)
    load = Load(target, workload, processes or default_processes(), timeout, seed, drain, repeats)
    title = target.authority if url else model or f"{name}, random weights"
    Run(name, title, load, out, arguments, server_pid).measure(schedule)
