"""motet: a streaming text-to-speech server, and a library. Only the names here are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from motet.errors import MotetError, RequestError, StartupError

if TYPE_CHECKING:
    from motet.library.asynchronous import AsyncSynthesizer, Report, Speech
    from motet.library.blocking import Synthesizer

__all__ = [
    "AsyncSynthesizer",
    "MotetError",
    "Report",
    "RequestError",
    "Speech",
    "StartupError",
    "Synthesizer",
]


def __getattr__(name: str) -> object:
    """The library is imported on first use, since the engine's process imports this package too."""
    if name not in __all__:
        raise AttributeError(f"module 'motet' has no attribute {name!r}")
    return vars(import_module("motet.library.blocking"))[name]
