"""Shows a run's figures: as lines while it goes, then as a table, JSON and a plot."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from motet.bench.levels import Chain, chain_name
from motet.bench.load import LoadGenerator
from motet.bench.summary import Spread, Summary, capacity, combine
from motet.bench.usage import Usage

_LATE_CLIENT_MS = 5.0
_SATURATED_CORES = 0.8
_LENGTH_TOLERANCE = 0.1


@dataclass(frozen=True, slots=True)
class Result:
    """What one load gave: a summary for each of its levels."""

    name: str
    summaries: list[Summary]

    @classmethod
    def median(cls, runs: Sequence[Self]) -> Self:
        """Merge the runs of one load with several seeds."""
        typical = sorted(runs, key=lambda run: run.throughput)[len(runs) // 2]
        levels = zip(*(run.summaries for run in runs), strict=True)
        return cls(typical.name, list(map(combine, levels, typical.summaries)))

    @property
    def throughput(self) -> float:
        """The audio seconds a second of the files, if the load has any, or else of all levels.

        Files arrive whole and late, so their figure is all that the engine made, less what the
        listeners received.
        """
        usage = self.summaries[0].usage
        if usage and usage.generated_audio_seconds_per_second is not None:
            live = (each for each in self.summaries if each.level.kind.has_listener)
            heard = sum(each.audio_seconds_per_second for each in live)
            return usage.generated_audio_seconds_per_second - heard
        return sum(each.audio_seconds_per_second for each in self.summaries)


def _console() -> Console:
    return Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 150)


@dataclass(slots=True)
class Report:
    title: str
    setup: Mapping[str, object]
    """What a reader needs to repeat the run."""
    limit_ms: float
    """The p95 first audio that a rate must keep under to count as capacity."""
    json_path: Path | None = None
    plot_path: Path | None = None
    results: list[Result] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """Why a load gave no result, by its name."""
    comparisons: dict[str, dict[str, object]] = field(default_factory=dict)
    console: Console = field(default_factory=_console)

    @property
    def _alone(self) -> list[Summary]:
        """The levels that ran alone, with no other level beside them or chained to them."""
        return [result.summaries[0] for result in self.results if len(result.summaries) == 1]

    def measure(
        self,
        generator: LoadGenerator,
        chain: Chain,
        name: str | None = None,
        baseline: str | None = None,
        server_pid: int | None = None,
    ) -> None:
        """Run one load, print its figures and rewrite the JSON, so that nothing can lose them."""
        name = name or chain_name(chain)
        console = self.console
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task(name, total=sum(mix[0].seconds for mix in chain))
            by_seed = generator.run(
                chain, lambda seconds: progress.update(task, completed=seconds), server_pid
            )
        runs = [Result(name, summaries) for summaries in by_seed]
        result = Result.median(runs)
        lines = [_line(summary) for summary in result.summaries]
        if name != chain_name(chain):
            lines = [f"{name}:", *(f"  {line}" for line in lines)]
        if len(runs) > 1:
            rates = ", ".join(f"{run.throughput:.1f}" for run in runs)
            lines.append(f"  These are medians of {len(runs)} seeds, which gave {rates} audio s/s")
        if usage := result.summaries[0].usage:
            lines.append(f"  {_usage_line(usage, result)}")
        if earlier := next((each for each in self.results if each.name == baseline), None):
            lines.append(f"  {self._compare(result, earlier)}")
        self.results.append(result)
        self.write_json()
        console.print("\n".join(lines), soft_wrap=True)

    def fail(self, name: str, problem: str) -> None:
        self.errors[name] = problem
        self.write_json()
        self.console.print(f"{name}: not measured. {problem}", soft_wrap=True)

    def finish(self) -> None:
        """Print the table, and draw the plot."""
        self.write_json()
        self.console.print(self._table())
        if any(summary.level.rate for summary in self._alone):
            rate = capacity(self._alone, self.limit_ms)
            found = f"{rate:g} requests/s" if rate else "none of these rates"
            self.console.print(f"Capacity with p95 first audio under {self.limit_ms:g} ms: {found}")
        if self.plot_path and any(summary.first_audio_ms for summary in self._alone):
            self._plot(self.plot_path)

    def write_json(self) -> None:
        if self.json_path:
            document = {
                "title": self.title,
                "setup": self.setup,
                "limit_ms": self.limit_ms,
                "capacity": capacity(self._alone, self.limit_ms),
                "errors": self.errors,
                "comparisons": self.comparisons,
                "levels": [
                    {"load": result.name, **asdict(each), "passed": each.passed}
                    for result in self.results
                    for each in result.summaries
                ],
            }
            self.json_path.write_text(json.dumps(document, indent=1) + "\n")

    def _compare(self, result: Result, baseline: Result) -> str:
        """Record how a result stands to its baseline, and return that as a sentence."""
        figures: dict[str, object] = {"baseline": baseline.name}
        parts = []
        if baseline.throughput > 0:
            figures["throughput_ratio"] = ratio = result.throughput / baseline.throughput
            parts.append(f"{ratio:.1%} of the throughput")
        ours, theirs = result.summaries[0].first_audio_ms, baseline.summaries[0].first_audio_ms
        if ours and theirs and baseline.summaries[0].level.kind.has_listener:
            p50, p95 = round(ours.p50 - theirs.p50, 2), round(ours.p95 - theirs.p95, 2)
            figures["first_audio_added_ms"] = {"p50": p50, "p95": p95}
            parts.append(f"first audio {p50:+.2f} ms (p50) and {p95:+.2f} ms (p95)")
        self.comparisons[result.name] = figures
        return f"Against {baseline.name}: {', '.join(parts) or 'nothing to compare'}"

    def _table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.add_column("level", overflow="fold")
        for heading in (
            *("requests", "first audio, ms\np50/p95/p99", "first byte, ms\np50/p95/p99"),
            *("under-\nruns", "503", "failed", "RTF", "audio\ns/s", "client\ncores", "pass"),
        ):
            table.add_column(heading, justify="right", overflow="fold")
        for result in self.results:
            for each in result.summaries:
                table.add_row(
                    _row_name(result, each),
                    str(each.requests),
                    _percentiles(each.first_audio_ms),
                    _percentiles(each.first_byte_ms),
                    str(each.underruns),
                    str(each.refused),
                    str(sum(each.failures.values())),
                    _real_time_factor(each),
                    f"{each.audio_seconds_per_second:.1f}",
                    f"{sum(each.usage.client_cores):.2f}" if each.usage else "-",
                    {True: "yes", False: "no", None: "-"}[each.passed],
                )
        return table

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # It takes half a second, so it is imported late.
        from matplotlib.ticker import LogFormatter

        curves: dict[str, list[tuple[float, float, Summary]]] = {}
        for each in self._alone:
            if each.first_audio_ms and each.audio_seconds_per_second:
                label = "Poisson" if each.level.rate else "closed loop"
                label += f", {each.level.kind.name}" if each.level.kind.name else ""
                point = (each.audio_seconds_per_second, each.first_audio_ms.p95, each)
                curves.setdefault(label, []).append(point)

        figure = Figure(figsize=(10, 5), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="audio seconds per second")
        axes.set(yscale="log", ylabel="p95 first audio, ms")
        axes.set_title(self.title, parse_math=False)
        for label, points in curves.items():
            loads, latencies, _ = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            axes.plot(loads, latencies, marker="o", label=label)
            for load, latency, each in points:
                name = each.name.partition("@")[0]
                name, color = (name, "black") if each.passed else (f"{name} ×", "red")
                axes.annotate(name, (load, latency), (4, 6), "data", "offset points", color=color)
        axes.axhline(self.limit_ms, color="gray", linestyle=":", label="limit for capacity")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.grid(alpha=0.3, which="both")
        figure.legend(title="× did not pass", loc="outside right upper", fontsize="small")
        figure.savefig(path, dpi=130)


def _row_name(result: Result, summary: Summary) -> str:
    if len(result.summaries) == 1:
        return result.name
    return summary.name if summary.name in result.name else f"{result.name}: {summary.name}"


def _line(summary: Summary) -> str:
    parts = [
        f"{summary.name}: {summary.requests} requests",
        f"first audio {_percentiles(summary.first_audio_ms)} ms",
        f"RTF {_real_time_factor(summary)}",
        f"{summary.audio_seconds_per_second:.1f} audio s/s",
    ]
    if summary.first_gap_at_ms:
        parts.append(
            f"{summary.underruns} underruns and {summary.warmup_underruns} in the warm-up, "
            f"of up to {summary.longest_gap_ms:.0f} ms, "
            f"{_percentiles(summary.first_gap_at_ms)} ms into the audio"
        )
    if summary.refused:
        parts.append(f"{summary.refused} got 503 after {_percentiles(summary.refused_after_ms)} ms")
    for kind, count in summary.failures.items():
        parts.append(f"{count} failed ({kind}: {summary.failure_details[kind]})")
    if summary.cut:
        parts.append(f"{summary.cut} were cut at the end ({summary.unanswered} unanswered)")
    if summary.queue_grew:
        parts.append("the queue grew")
    if (ratio := summary.forced_length_ratio) and abs(ratio - 1) > _LENGTH_TOLERANCE:
        parts.append(f"the audio was {ratio:.0%} of the forced length")
    if summary.client_lag_ms and summary.client_lag_ms.p95 > _LATE_CLIENT_MS:
        parts.append(f"the client itself was {summary.client_lag_ms.p95:.0f} ms late (p95)")
    return ", ".join(parts)


def _usage_line(usage: Usage, result: Result) -> str:
    busiest = max(usage.client_cores)
    line = f"Cores used: client {sum(usage.client_cores):.2f} (busiest process {busiest:.2f})"
    if cores := usage.server_cores.values():
        each = " ".join(f"{value:.2f}" for value in cores)
        line += f", server {sum(cores):.2f} ({each})"
    if busiest > _SATURATED_CORES:
        line += ". The client was saturated, so its times are late: add --processes"
    if usage.generated_audio_seconds_per_second is not None:
        line += f". The engine made {result.throughput:.1f} audio s/s for the files"
    return line


def _percentiles(spread: Spread | None) -> str:
    return f"{spread.p50:.1f}/{spread.p95:.1f}/{spread.p99:.1f}" if spread else "-"


def _real_time_factor(summary: Summary) -> str:
    return f"{summary.real_time_factor:.4f}" if summary.real_time_factor else "-"
