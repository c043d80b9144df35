"""The Prometheus metrics of one server. No label holds a voice or a text."""

from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from typing import Literal, TypeAlias, get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from motet.engine.client import Engine
from motet.engine.messages import Stats

Transport: TypeAlias = Literal["http", "ws", "realtime"]
Outcome: TypeAlias = Literal[
    "stop", "length", "guard", "cancelled", "invalid", "overloaded", "error"
]

_WAITS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20)
_STEPS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.04, 0.08, 0.16, 0.5)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 5)
_ROWS = tuple(2**n for n in range(11))

try:
    VERSION = version("motet")
except PackageNotFoundError:  # run from a source tree
    VERSION = "unknown"


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="motet", registry=self.registry)

        labels = ("transport", "outcome")
        requests = self._counter("requests", "Requests, utterances and responses ended.", *labels)
        self.requests = {
            key: requests.labels(*key) for key in product(get_args(Transport), get_args(Outcome))
        }
        self.audio_seconds = self._counter("audio_seconds", "Audio made for clients.")
        self.input_characters = self._counter("input_characters", "Text accepted.")
        self.underruns = self._counter("underruns", "Streams that fell behind their playback.")
        stops = self._counter("guard_stops", "Generations that a guard ended.", "reason")
        self.guard_stops = {reason: stops.labels(reason) for reason in ("silence", "overrun")}
        lookups = self._counter("voice_cache", "Look-ups of an encoded clip.", "result")
        self.voice_cache = {result: lookups.labels(result) for result in ("hit", "miss")}

        waits = self._histogram("first_audio_seconds", "Text to first audio.", _WAITS, "transport")
        self.first_audio = {transport: waits.labels(transport) for transport in get_args(Transport)}
        self.queue_seconds = self._histogram("queue_seconds", "The wait for a slot.", _WAITS)
        self.real_time_factor = self._histogram(
            "real_time_factor", "Wall time divided by audio time.", _FACTORS
        )

        self._steps = self._counter("steps", "Steps of the engine.")
        self._preemptions = self._counter("preemptions", "Streams that gave up their pages.")
        self._cached = self._counter("cached_positions", "Prompt positions from the prefix cache.")
        self._step_seconds = self._histogram("step_seconds", "The time of a step.", _STEPS)
        self._batch_size = self._histogram("batch_size", "Streams in a step.", _ROWS)
        self._seen = Stats()

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"motet_{name}", help, registry=self.registry).set_function(read)

    def watch(self, engine: Engine) -> None:
        """Report on an engine that has started."""
        engine.on_stats = self._count
        info = engine.info
        self.gauge("streams_running", "Generations with a slot.", lambda: engine.stats.running)
        self.gauge("streams_max", "Slots.", lambda: info.max_streams)
        self.gauge("queue_depth", "Generations waiting for a slot.", lambda: engine.stats.waiting)
        self.gauge("kv_tokens_used", "KV positions in use.", lambda: engine.stats.kv_tokens_used)
        self.gauge("kv_tokens_max", "Positions in the KV cache.", lambda: info.kv_tokens)
        facts = {
            "version": VERSION,
            "model": engine.name,
            "device": info.device,
            "dtype": info.dtype,
        }
        Gauge("motet_info", "What is served.", facts, registry=self.registry).labels(**facts).set(1)

    def _count(self, stats: Stats) -> None:
        self._steps.inc(stats.steps - self._seen.steps)
        self._preemptions.inc(stats.preemptions - self._seen.preemptions)
        self._cached.inc(stats.cached_positions - self._seen.cached_positions)
        self._seen = stats
        for rows, seconds in stats.recent_steps:
            self._batch_size.observe(rows)
            self._step_seconds.observe(seconds)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"motet_{name}", help, labels, registry=self.registry)

    def _histogram(
        self, name: str, help: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(f"motet_{name}", help, labels, registry=self.registry, buckets=buckets)
