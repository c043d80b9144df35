"""Clips: the queue and cache in the engine, and encoders that are padded as for CUDA graphs."""

from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from motet.audio.clips import MAX_CLIP_SECONDS
from motet.engine.core.clip_runner import GRAPH_SECONDS, ClipRunner
from motet.engine.core.clips import ClipQueue
from motet.engine.core.policy import Policy
from motet.engine.messages import Encode, Encoded, Failed
from motet.models.clip_encoder import ClipEncoder
from motet.models.prompt import EncodedClip
from motet.speech.resolver import CLIP_PADDING_SECONDS
from tests.engine.rig import shared_rig
from tests.goldens import CASES

CLONES = [case for case in CASES if case.clip_path and "ref_codes" in case.tensors]
ONE_OF_EACH = list({str(case).split("/")[0]: case for case in CLONES}.values())


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
@torch.inference_mode()
def test_a_padded_clip_of_any_length_is_encoded_as_it_is_at_its_own_length(case):
    rig = shared_rig(case.checkpoint)
    spec, encode = rig.batcher.vocoder.spec, rig.encoder
    runner = ClipRunner(encode, spec.sample_rate, True, lambda: None)
    runner.warm_up((1.5,))
    rng, size = np.random.default_rng(0), round(1.5 * spec.sample_rate)
    whole = spec.sample_rate // spec.hop * spec.hop + spec.hop
    speech = np.resize(case.clip_samples, size)
    lengths = [size, size - 1, whole - 1, whole, whole + 1, *rng.integers(whole, size, 4)]
    for length in lengths:
        assert runner.launch(speech[:length]) == runner.seconds[size]
        padded, exact = runner.result(), encode(speech[:length])
        np.testing.assert_array_equal(padded.codes, exact.codes, strict=True)
        if exact.vector is not None:
            np.testing.assert_allclose(padded.vector, exact.vector, atol=1e-5, rtol=1e-5)


def test_the_longest_clip_has_a_graph():
    assert max(GRAPH_SECONDS) >= MAX_CLIP_SECONDS + CLIP_PADDING_SECONDS


class GatedEncoder(ClipEncoder):
    """Its one code is the clip's length. It waits for `go`, and has no memory for long clips."""

    device = torch.device("cpu")

    def __init__(self):
        self.parts, self.go, self.calls = [self._encode], Event(), 0

    def _encode(self, samples, length):
        assert self.go.wait(60)
        self.calls += 1
        if length > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return length.view(1, 1)

    def assemble(self, outputs, length):
        return EncodedClip(outputs[0])


class Bench:
    def __init__(self, max_queue=8, capacity=8):
        self.encoder, self.now, self.woken = GatedEncoder(), 0.0, Event()
        runner = ClipRunner(self.encoder, 10, False, self.woken.set)
        self.queue = ClipQueue({0: runner}, max_queue, Policy(), lambda: self.now, capacity)
        self.events = {}

    def submit(self, id, length):
        self.queue.submit(Encode(id, length, np.zeros(length, np.float32)))
        self.advance()

    def advance(self):
        self.events |= {event.id: event for event in self.queue.advance(lambda: 1.0)}

    def finish(self):
        self.encoder.go.set()
        while self.queue.busy:
            assert self.woken.wait(60)
            self.woken.clear()
            self.advance()


def test_a_clip_that_runs_out_of_memory_fails_alone_and_a_cancelled_one_is_skipped():
    bench = Bench()
    for id, length in enumerate([200, 1, 2]):
        bench.submit(id, length)
    bench.queue.cancel(1)
    bench.finish()
    message = "The clip could not be encoded (OutOfMemoryError)."
    assert bench.events.pop(0) == Failed(0, "generation_failed", message)
    assert {id: event.clip.codes.item() for id, event in bench.events.items()} == {2: 2}
    assert bench.encoder.calls == 2


def test_a_clip_is_encoded_once_for_all_who_ask_until_the_cache_forgets_it():
    bench = Bench(capacity=2)
    for id, length in enumerate([1, 1, 2, 2, 2]):  # one is running, and one is waiting
        bench.submit(id, length)
    bench.queue.cancel(2)
    bench.finish()
    for id, length in enumerate([1, 3, 1, 2], start=5):
        bench.submit(id, length)
        bench.finish()
    cached = {id: event.cached for id, event in bench.events.items()}
    assert cached == {0: False, 1: True, 3: False, 4: True, 5: True, 6: False, 7: True, 8: False}
    assert bench.encoder.calls == 4


@pytest.mark.parametrize(("max_queue", "refused"), [(2, [3, 1, 2]), (None, [])])
def test_waiting_clips_are_limited_in_number_and_time_unless_the_queue_has_no_limit(
    max_queue, refused
):
    bench = Bench(max_queue)
    for id in range(4):
        bench.submit(id, id + 1)
    assert list(bench.events) == refused[:1]
    bench.now += Policy().queue_seconds + 1
    bench.advance()
    assert [id for id, event in bench.events.items() if event.code == "overloaded"] == refused
    bench.finish()
    assert sum(isinstance(event, Encoded) for event in bench.events.values()) == 4 - len(refused)


def test_clips_are_spaced_out_to_their_share_of_the_device():
    now, launches = [0.0], []
    runner = SimpleNamespace(
        launch=lambda _: launches.append(now[0]) or 0.25, done=lambda: True, result=object
    )
    queue = ClipQueue({0: runner}, None, Policy(), lambda: now[0])
    for id in range(3):
        queue.submit(Encode(id, id, np.zeros(1, np.float32)))
    while queue.busy:
        queue.advance(lambda: 0.5)
        now[0] += 0.125
    assert launches == [0, 0.5, 1]


def test_a_second_clip_queues_behind_a_running_graph_and_each_gets_its_own_result():
    encoder, now = GatedEncoder(), [0.0]
    encoder.go.set()
    runner = ClipRunner(encoder, 10, True, lambda: None)
    runner.warm_up((2,))
    queue = ClipQueue({0: runner}, None, Policy(), lambda: now[0])
    for id in range(3):
        queue.submit(Encode(id, id, np.zeros(id + 1, np.float32)))

    def advance():
        events = []
        for _ in range(5):
            now[0] += 100
            events += queue.advance(lambda: 1.0)
        return [(event.id, event.clip.codes.item()) for event in events]

    runner.done = lambda: False
    assert (advance(), queue.waiting) == ([], 1)
    del runner.done
    assert advance() == [(0, 1), (1, 2), (2, 3)]
