"""Encodes reference clips on a thread and a CUDA stream of their own, beside running streams."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch

from motet.engine.core.executors import side_thread
from motet.engine.messages import Encode, Encoded, Event, Failed
from motet.models.prompt import EncodedClip, Samples

logger = logging.getLogger(__name__)


class ClipWorker:
    def __init__(
        self,
        encode: Callable[[Samples], EncodedClip],
        device: torch.device,
        send: Callable[[list[Event]], None],
    ) -> None:
        self._encode = encode
        self._send = send
        self._executor = side_thread(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queued: dict[int, Future[None]] = {}

    @property
    def busy(self) -> bool:
        self._queued = {id: work for id, work in self._queued.items() if not work.done()}
        return bool(self._queued)

    def warm_up(self, samples: int) -> None:
        noise = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
        self._executor.submit(self._run, noise).result()

    def submit(self, command: Encode) -> None:
        self._queued[command.id] = self._executor.submit(self._answer, command)

    def cancel(self, id: int) -> None:
        if work := self._queued.get(id):
            work.cancel()

    def _run(self, samples: Samples) -> EncodedClip:
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            return self._encode(samples)

    def _answer(self, command: Encode) -> None:
        try:
            self._send([Encoded(command.id, self._run(command.samples))])
        except Exception as error:  # above all, out of memory: it must cost no other request
            logger.exception("A clip could not be encoded")
            message = f"The clip could not be encoded ({type(error).__name__})."
            self._send([Failed(command.id, "generation_failed", message)])
