"""The engine's process: it loads a checkpoint onto the device, and then runs the loop."""

import gc
import socket
import sys
from threading import Event

import torch

from motet.engine.core.clips import ClipWorker
from motet.engine.core.link import Link
from motet.engine.core.loop import serve
from motet.engine.core.startup import start_engine
from motet.engine.messages import Fatal, Loading
from motet.engine.settings import Settings
from motet.errors import StartupError


def main(parent: socket.socket, settings: Settings) -> None:
    """Run until the parent ends this process. `motet.engine.child` calls this."""
    sys.setswitchinterval(1e-4)
    link = Link(parent)
    link.send([_describe_device(settings)])
    while not (messages := link.receive(None)):
        pass  # the parent is finding or downloading the checkpoint
    (source,) = messages
    with torch.inference_mode():
        try:
            built, clips = start_engine(settings, source, link.wake), None
            if built.loaded.encode:
                clips = ClipWorker(built.loaded.encode, built.loaded.encoder_device, link.send)
                clips.warm_up(built.capabilities.sample_rate)
        except (StartupError, MemoryError, RuntimeError) as error:
            link.send([Fatal(_explain(error, source.name))])
            Event().wait()  # an exit could come before the message is written
            return
        gc.collect()
        gc.freeze()  # a full collection over the model's objects would be a gap in every stream
        link.places = built.ready.max_streams + settings.max_queue
        link.send([built.ready])
        serve(link, built.batcher, clips)


def _describe_device(settings: Settings) -> Loading:
    if settings.device in ("auto", "cuda") and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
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
