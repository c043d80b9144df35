"""The Prometheus metrics. No label holds a voice or a text.

Each worker counts its own requests, and the supervisor counts the engine's work. To answer
`/metrics`, the supervisor takes a snapshot from every worker and adds them up.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Literal, TypeAlias, get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

from motet.engine.messages import Ready, Stats
from motet.speech.events import GuardReason

Transport: TypeAlias = str
"""The label that a protocol gives to its requests, such as `http`."""
Outcome: TypeAlias = Literal[
    "stop", "length", "guard", "cancelled", "invalid", "overloaded", "error"
]
Snapshot: TypeAlias = list[Metric]

_WAITS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20)
_STEPS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.04, 0.08, 0.16, 0.5)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 5)
_ROWS = tuple(2**n for n in range(11))

try:
    VERSION = version("motet")
except PackageNotFoundError:  # run from a source tree
    VERSION = "unknown"


class _Registry:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()

    def snapshot(self) -> Snapshot:
        return list(self.registry.collect())

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"motet_{name}", help, registry=self.registry).set_function(read)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"motet_{name}", help, labels, registry=self.registry)

    def _histogram(
        self, name: str, help: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(f"motet_{name}", help, labels, registry=self.registry, buckets=buckets)


class Metrics(_Registry):
    """What one worker counts. The server reports the sum over its workers, gauges included."""

    def __init__(self) -> None:
        super().__init__()
        ProcessCollector(namespace="motet", registry=self.registry)

        self._requests = self._counter(
            "requests", "Requests, utterances and responses ended.", "transport", "outcome"
        )
        self.requests: dict[tuple[Transport, Outcome], Counter] = {}
        self.audio_seconds = self._counter("audio_seconds", "Audio made for clients.")
        self.model_audio_seconds = self._counter(
            "model_audio_seconds", "Audio of ended requests, by checkpoint.", "model"
        )
        self.input_characters = self._counter("input_characters", "Text accepted.")
        self.underruns = self._counter("underruns", "Streams that fell behind their playback.")
        stops = self._counter(
            "guard_stops", "Generations that a guard ended, or found to have ended early.", "reason"
        )
        self.guard_stops = {reason: stops.labels(reason) for reason in get_args(GuardReason)}
        lookups = self._counter("voice_cache", "Look-ups of an encoded clip.", "result")
        self.voice_cache = {result: lookups.labels(result) for result in ("hit", "miss")}

        self._first_audio = self._histogram(
            "first_audio_seconds", "Text to first audio.", _WAITS, "transport"
        )
        self.first_audio: dict[Transport, Histogram] = {}
        self.queue_seconds = self._histogram("queue_seconds", "The wait for a slot.", _WAITS)
        self.real_time_factor = self._histogram(
            "real_time_factor", "Wall time divided by audio time.", _FACTORS
        )

    def add_transport(self, transport: Transport) -> None:
        """Start a label's series at zero, so that Prometheus sees its first request as a rise."""
        self.first_audio[transport] = self._first_audio.labels(transport)
        for outcome in get_args(Outcome):
            self.requests[transport, outcome] = self._requests.labels(transport, outcome)


class SupervisorMetrics(_Registry):
    """What the supervisor counts: the engine's work, and the workers that it replaces."""

    def __init__(self) -> None:
        super().__init__()
        self.worker_restarts = self._counter("worker_restarts", "Workers that were replaced.")
        self._steps = self._counter("steps", "Steps of the engine.")
        self._frames = self._counter("frames", "Frames of audio that the model has generated.")
        self._preemptions = self._counter("preemptions", "Streams that gave up their pages.")
        self._cached = self._counter("cached_positions", "Prompt positions from the prefix cache.")
        self._step_seconds = self._histogram("step_seconds", "The time of a step.", _STEPS)
        self._batch_size = self._histogram("batch_size", "Streams in a step.", _ROWS)
        self._stats = Stats()
        self._info: Ready | None = None

    def engine_started(self, models: list[str], info: Ready) -> None:
        """Show the engine's gauges. After a reload, only the sizes can be new."""
        if self._info is None:
            self._add_engine_gauges(models, info)
        self._info = info

    def engine_stopped(self) -> None:
        """Note that the next engine's counts will start from zero."""
        self._stats = Stats()

    def count(self, stats: Stats) -> None:
        self._steps.inc(stats.steps - self._stats.steps)
        self._frames.inc(stats.frames - self._stats.frames)
        self._preemptions.inc(stats.preemptions - self._stats.preemptions)
        self._cached.inc(stats.cached_positions - self._stats.cached_positions)
        self._stats = stats
        for rows, seconds in stats.recent_steps:
            self._batch_size.observe(rows)
            self._step_seconds.observe(seconds)

    def _add_engine_gauges(self, models: list[str], first: Ready) -> None:
        def info() -> Ready:
            return self._info or first

        self.gauge("streams_running", "Generations with a slot.", lambda: self._stats.running)
        self.gauge("streams_max", "Slots.", lambda: info().max_streams)
        self.gauge("queue_depth", "Generations waiting for a slot.", lambda: self._stats.waiting)
        self.gauge("kv_tokens_used", "KV positions in use.", lambda: self._stats.kv_tokens_used)
        self.gauge("kv_tokens_max", "Positions in the KV cache.", lambda: info().kv_tokens)
        labels = ("version", "model", "device", "dtype")
        served = Gauge("motet_info", "What is served.", labels, registry=self.registry)
        for model in models:
            served.labels(VERSION, model, first.device, first.dtype).set(1)


def add_up(families: Iterable[Metric]) -> Snapshot:
    """Join the snapshots of several processes: samples with the same name and labels are added."""
    totals: dict[str, Metric] = {}
    values: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
    for family in families:
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        known = values.setdefault(family.name, {})
        for sample in family.samples:
            key = sample.name, tuple(sample.labels.items())
            if sample.name == "motet_process_start_time_seconds":  # a date: keep the earliest
                known[key] = min(known.get(key, sample.value), sample.value)
            else:
                known[key] = known.get(key, 0) + sample.value
    for family_name, total in totals.items():
        for (name, labels), value in values[family_name].items():
            total.add_sample(name, dict(labels), value)
    return list(totals.values())


def without_gauges(snapshot: Snapshot) -> Snapshot:
    """Return what is still true after a worker has died: its counters and histograms."""
    return [family for family in snapshot if family.type != "gauge"]


@dataclass(frozen=True)
class _Collector:
    snapshot: Snapshot

    def collect(self) -> Snapshot:
        return self.snapshot


def render(snapshot: Snapshot) -> bytes:
    """Write a snapshot in Prometheus's text format."""
    return prometheus_client.generate_latest(_Collector(snapshot))
