"""What an operator can set about the server. The engine's part is in `motet.engine.settings`."""

from dataclasses import dataclass, field
from pathlib import Path

from motet.engine.settings import Settings
from motet.server.access import Access


@dataclass(frozen=True, slots=True)
class ServerOptions:
    """The flags of `motet serve`. The supervisor and each worker have a copy."""

    engine: Settings
    host: str
    port: int
    access: Access
    voices_dir: Path
    workers: int | None = None
    """None chooses a number from the cores and the device."""
    idle_unload: float | None = None
    """Seconds without work after which the engine exits until it is needed. None is never."""
    pronunciations: dict[str, str] = field(default_factory=dict)
    """These apply to every request."""
