"""Compresses whole files in other processes, since one core encodes a tenth of what a GPU makes."""

import asyncio
import multiprocessing
import os
import signal
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from motet.audio.encoder import Encoder
from motet.audio.formats import AudioSpec
from motet.engine.cores import usable_cores
from motet.errors import MotetError

_RESERVED_CORES = 3  # for the engine and the batch's own process
_MOST_PROCESSES = 16


class Compressors:
    """A pool of encoder processes. Each one starts only when there is work for it."""

    def __init__(self) -> None:
        processes = min(max(usable_cores() - _RESERVED_CORES, 1), _MOST_PROCESSES)
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(processes, context, _follow_parent)

    async def compress(self, pcm: bytes, spec: AudioSpec) -> bytes:
        """Encode `pcm`, which already has the sample rate, the speed and the volume of `spec`."""
        codec = AudioSpec(spec.format, spec.sample_rate, bit_rate=spec.bit_rate)
        try:
            return await asyncio.wrap_future(self._pool.submit(_compress, pcm, codec))
        except BrokenExecutor:
            raise MotetError("An encoder's process was killed. Run the batch again.") from None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _compress(pcm: bytes, spec: AudioSpec) -> bytes:
    encoder = Encoder(spec, spec.sample_rate)
    data = encoder.encode(pcm) + encoder.finish()
    header = encoder.exact_header()
    return header + data[len(header) :]


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
