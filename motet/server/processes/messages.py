"""Everything that crosses between the supervisor and a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from motet.engine.messages import Fatal, Ready
from motet.models.source import Source
from motet.server.metrics import Snapshot

# To a worker


@dataclass(frozen=True, slots=True)
class NewConnection:
    """It brings a client's socket, from which nothing has been read."""


@dataclass(frozen=True, slots=True)
class Prepare:
    """The checkpoints have been found. The worker reads their tokenizers, and says `Prepared`."""

    sources: Sequence[Source]


@dataclass(frozen=True, slots=True)
class EngineLoaded:
    """It brings the worker's socket to the engine."""

    info: Ready


@dataclass(frozen=True, slots=True)
class EngineUnloaded:
    """For a worker that starts while the engine is unloaded: take requests all the same."""

    info: Ready


@dataclass(frozen=True, slots=True)
class ReloadFailed:
    """The engine could not be loaded again for the requests that wait."""


@dataclass(frozen=True, slots=True)
class TakeSnapshot:
    """The worker answers `MetricsSnapshot`, which also shows that it is not stuck."""


@dataclass(frozen=True, slots=True)
class MetricsReport:
    """The answer to the worker's oldest `MetricsWanted`."""

    text: bytes


@dataclass(frozen=True, slots=True)
class Drain:
    """Refuse new work, and answer `Drained` when the accepted work has ended."""


@dataclass(frozen=True, slots=True)
class BreakOff:
    """Fail the work that is still running."""


@dataclass(frozen=True, slots=True)
class Exit:
    seconds: float
    """How long the last bytes of finished responses get to reach slow readers."""


ToWorker: TypeAlias = (
    NewConnection
    | Prepare
    | EngineLoaded
    | EngineUnloaded
    | ReloadFailed
    | TakeSnapshot
    | MetricsReport
    | Drain
    | BreakOff
    | Exit
)

# To the supervisor


@dataclass(frozen=True, slots=True)
class Listening:
    """The worker can answer HTTP, though only with probes and refusals so far."""


@dataclass(frozen=True, slots=True)
class Prepared:
    notices: tuple[str, ...]
    """What the operator should be told about the checkpoints, such as a licence."""


@dataclass(frozen=True, slots=True)
class ConnectionsClosed:
    total: int
    """How many have closed since the worker started."""


@dataclass(frozen=True, slots=True)
class EngineReleased:
    """The worker has been idle for `--idle-unload`, and has closed its socket to the engine."""


@dataclass(frozen=True, slots=True)
class EngineWanted:
    """The worker has work and no socket to the engine. It waits for `EngineLoaded`."""


@dataclass(frozen=True, slots=True)
class MetricsSnapshot:
    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class MetricsWanted:
    """A client of this worker has asked for `/metrics`."""


@dataclass(frozen=True, slots=True)
class Drained:
    """The worker has no open request or WebSocket."""


ToSupervisor: TypeAlias = (
    Listening
    | Prepared
    | Fatal
    | ConnectionsClosed
    | EngineReleased
    | EngineWanted
    | MetricsSnapshot
    | MetricsWanted
    | Drained
)
