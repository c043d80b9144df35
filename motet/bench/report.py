"""Shows a run's figures: as lines while it goes, then as a table, JSON and a plot."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from motet.bench.levels import Chain
from motet.bench.load import LoadGenerator
from motet.bench.summary import Spread, Summary, capacity

_BUSY_CLIENT_MS = 5.0


@dataclass(slots=True)
class Report:
    title: str
    setup: Mapping[str, object]
    """What a reader needs to repeat the run."""
    limit_ms: float
    """The p95 first audio that a rate must keep under to count as capacity."""
    json_path: Path | None = None
    plot_path: Path | None = None
    summaries: list[Summary] = field(default_factory=list)
    plotted: list[Summary] = field(default_factory=list)
    """Not the levels that follow another with no pause: their latency is that one's doing."""

    def measure(self, generator: LoadGenerator, chains: Iterable[Chain]) -> None:
        """Run the levels. The JSON is rewritten after each, so a run that is cut short has it."""
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 120)
        self.write_json()
        for chain in chains:
            summaries = _run_with_progress(generator, chain, console)
            self.summaries += summaries
            self.plotted.append(summaries[0])
            for summary in summaries:
                console.print(_line(summary), markup=False, soft_wrap=True)
            self.write_json()
        console.print(self._table())
        rate = capacity(self.summaries, self.limit_ms)
        if any(summary.level.rate for summary in self.summaries):
            found = f"{rate:g} requests/s" if rate else "none of these rates"
            console.print(f"Capacity with p95 first audio under {self.limit_ms:g} ms: {found}")
        if self.plot_path:
            self._plot(self.plot_path)

    def write_json(self) -> None:
        if self.json_path:
            document = {
                "title": self.title,
                "setup": self.setup,
                "limit_ms": self.limit_ms,
                "capacity": capacity(self.summaries, self.limit_ms),
                "levels": [asdict(each) | {"passed": each.passed} for each in self.summaries],
            }
            self.json_path.write_text(json.dumps(document, indent=1) + "\n")

    def _table(self) -> Table:
        table = Table("level", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in (
            *("requests", "first audio, ms\np50/p95/p99", "first byte, ms\np50/p95/p99"),
            *("under-\nruns", "503", "failed", "RTF", "audio\ns/s", "pass"),
        ):
            table.add_column(heading, justify="right", overflow="fold")
        for each in self.summaries:
            table.add_row(
                each.name,
                str(each.requests),
                _percentiles(each.first_audio_ms),
                _percentiles(each.first_byte_ms),
                str(each.underruns),
                str(each.refused),
                str(sum(each.failures.values())),
                _real_time_factor(each),
                f"{each.audio_seconds_per_second:.1f}",
                "yes" if each.passed else "no",
            )
        return table

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # Half a second that no other command should pay.
        from matplotlib.ticker import LogFormatter

        curves: dict[str, list[tuple[float, float, Summary]]] = {}
        for each in self.plotted:
            if each.first_audio_ms and each.audio_seconds_per_second:
                label = "Poisson" if each.level.rate else "closed loop"
                label += f", {each.level.clone} clip" if each.level.clone else ""
                point = (each.audio_seconds_per_second, each.first_audio_ms.p95, each)
                curves.setdefault(label, []).append(point)

        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="audio seconds per second")
        axes.set(yscale="log", ylabel="p95 first audio, ms")
        axes.set_title(self.title, parse_math=False)
        for label, points in curves.items():
            loads, latencies, _ = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            axes.plot(loads, latencies, marker="o", label=label)
            for load, latency, each in points:
                name, color = (each.name, "black") if each.passed else (f"{each.name} ×", "red")
                axes.annotate(name, (load, latency), (4, 6), "data", "offset points", color=color)
        axes.axhline(self.limit_ms, color="gray", linestyle=":", label="limit for capacity")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.grid(alpha=0.3, which="both")
        axes.legend(title="× did not pass")
        figure.savefig(path, dpi=130)


def _run_with_progress(generator: LoadGenerator, chain: Chain, console: Console) -> list[Summary]:
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        name = "+".join(level.name for level in chain)
        task = progress.add_task(name, total=sum(level.seconds for level in chain))
        return generator.run(chain, lambda seconds: progress.update(task, completed=seconds))


def _line(summary: Summary) -> str:
    parts = [
        f"{summary.name}: {summary.requests} requests",
        f"first audio {_percentiles(summary.first_audio_ms)} ms",
        f"RTF {_real_time_factor(summary)}",
        f"{summary.audio_seconds_per_second:.1f} audio s/s",
    ]
    if summary.underruns:
        parts.append(f"{summary.underruns} underruns of up to {summary.longest_gap_ms:.0f} ms")
    if summary.refused:
        parts.append(f"{summary.refused} got 503 after {_percentiles(summary.refused_after_ms)} ms")
    for kind, count in summary.failures.items():
        parts.append(f"{count} failed ({kind}: {summary.failure_details[kind]})")
    if summary.queue_grew:
        parts.append("the queue grew")
    if summary.client_lag_ms and summary.client_lag_ms.p95 > _BUSY_CLIENT_MS:
        parts.append(f"the client itself was {summary.client_lag_ms.p95:.0f} ms late (p95)")
    return ", ".join(parts)


def _percentiles(spread: Spread | None) -> str:
    return f"{spread.p50:.1f}/{spread.p95:.1f}/{spread.p99:.1f}" if spread else "-"


def _real_time_factor(summary: Summary) -> str:
    return f"{summary.real_time_factor:.4f}" if summary.real_time_factor else "-"
