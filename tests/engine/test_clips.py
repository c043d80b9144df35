from queue import SimpleQueue
from threading import Event

import numpy as np
import torch

from motet.engine.core.clips import ClipWorker
from motet.engine.messages import Encode, Encoded, Failed
from motet.models.prompt import EncodedClip


def test_clips_wait_off_the_loop_and_one_that_runs_out_of_memory_fails_alone():
    go, events = Event(), SimpleQueue()

    def encode(samples):
        go.wait()
        if len(samples) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return EncodedClip(np.zeros((1, 1), np.int32))

    worker = ClipWorker(encode, torch.device("cpu"), events.put)
    for id, length in enumerate([2, 1, 1]):
        worker.submit(Encode(id, np.zeros(length, np.float32)))
    worker.cancel(1)
    assert worker.busy
    go.set()

    (failed,), (encoded,) = events.get(timeout=60), events.get(timeout=60)
    message = "The clip could not be encoded (OutOfMemoryError)."
    assert failed == Failed(0, "generation_failed", message)
    assert isinstance(encoded, Encoded)
    assert encoded.id == 2
