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
    """With None, the number of workers follows from the cores and the device."""
    idle_unload: float | None = None
    """The engine exits after this many seconds without work. With None, it stays loaded."""
    pronunciations: dict[str, str] = field(default_factory=dict)
    """These apply to every request."""
