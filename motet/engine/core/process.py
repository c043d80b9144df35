"""The engine's process: it owns the device, and lives exactly as long as its socket."""

import gc
import signal
import socket
import sys
from typing import Any

from motet.engine.core.link import Link
from motet.engine.messages import Fatal
from motet.errors import StartupError


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the front end drains, and then ends us
        signal.signal(stop, signal.SIG_IGN)
    sys.setswitchinterval(1e-4)
    link = Link(socket.socket(fileno=int(sys.argv[1])))

    import torch  # takes seconds, in which the link already notices a lost front end

    from motet.engine.core.clips import ClipWorker
    from motet.engine.core.loop import serve
    from motet.engine.core.startup import start_engine

    setup: list[Any] = []
    while len(setup) < 2:
        setup += link.receive(None)
    settings, source = setup
    with torch.inference_mode():
        try:
            built, clips = start_engine(settings, source, link.wake), None
            if built.loaded.encode:
                clips = ClipWorker(built.loaded.encode, built.device, link.send)
                clips.warm_up(built.capabilities.sample_rate)
        except (StartupError, MemoryError, RuntimeError) as error:
            link.send([Fatal(_explain(error, source.name))])
            link.watcher.join()
            return
        gc.collect()
        gc.freeze()  # a full collection over the model's objects would be a gap in every stream
        link.send([built.ready])
        serve(link, built.batcher, clips)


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


if __name__ == "__main__":
    main()
