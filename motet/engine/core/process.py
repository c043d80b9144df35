"""The engine's process: it loads the checkpoints onto the device, and then runs the loop."""

import gc
import logging
import socket
import sys
from threading import Event
from typing import NoReturn

import torch

from motet.engine.core.backends import choose_backend
from motet.engine.core.link import Link
from motet.engine.core.loop import serve
from motet.engine.core.startup import start_engine
from motet.engine.messages import Fatal, Loading, Logged
from motet.engine.settings import Settings
from motet.errors import StartupError
from motet.models.source import names_of


def main(parent: socket.socket, settings: Settings) -> None:
    """Run until the parent ends this process. `motet.engine.child` calls this."""
    link = Link(parent)
    logging.getLogger("motet").addHandler(_LogToParent(link))
    logging.getLogger("motet").setLevel(logging.INFO)
    try:
        backend = choose_backend(settings)
    except StartupError as error:
        _fail(link, str(error))
    link.send([_describe(backend.device)])
    while not (messages := link.receive(None)):
        pass  # the parent is finding or downloading the checkpoints
    (sources,) = messages
    with torch.inference_mode():
        try:
            built = start_engine(settings, sources, link.wake, backend)
        except (StartupError, MemoryError, RuntimeError) as error:
            _fail(link, _explain(error, names_of(sources)))
        gc.collect()
        gc.freeze()  # a full collection over the model's objects would be a gap in every stream
        sys.setswitchinterval(1e-4)  # Any sooner, it would slow the threads that compile kernels.
        link.places = settings.places(built.ready.max_streams)
        if settings.files_only:
            built.batcher.scheduler.admission.expect_no_listeners()
        link.send([built.ready])
        serve(link, built.batcher, built.clips)


class _LogToParent(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send([Logged(record.levelno, self.format(record))])


def _fail(link: Link, message: str) -> NoReturn:
    """Report the cause, and wait for the parent to end this process."""
    link.send([Fatal(message)])
    while True:  # An exit could come before the message is written.
        Event().wait()


def _describe(device: torch.device) -> Loading:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Loading(gpu.name, gpu.multi_processor_count)
    return Loading()


def _explain(error: Exception, model: str) -> str:
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, MemoryError) or any(
        s in str(error) for s in ("out of memory", "allocate")
    ):
        return (
            f"There is too little memory for {model}. Lower --max-streams or --kv-cache-tokens, "
            "free some memory, or use a smaller model."
        )
    raise error
