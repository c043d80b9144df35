"""The output stage, and how a worker orders and limits its encoding."""

import asyncio
import io
import random
import time
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from motet.audio.formats import FORMATS, AudioSpec
from motet.engine.messages import Retime
from motet.errors import RequestError
from motet.speech import admission
from motet.speech.admission import EncodingAdmission
from motet.speech.encode_queue import EncodeQueue
from motet.speech.events import Audio, Done, SegmentEnd, SegmentStart
from tests.decoding import decode
from tests.speech.scripted import Heard, resolve_for, scripted, settle, tone

MP3 = AudioSpec("mp3")


async def events_of(service, packaging, **fields):
    utterance = service.open(await resolve_for(service, **fields), "sentence")
    utterance.write("One. Two. Three.")
    utterance.end()
    return [event async for event in service.output(utterance, packaging)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("packaging", ["stream", "file", "segment_streams", "segment_files"])
async def test_the_offsets_of_the_audio_add_up_to_its_length(format, packaging):
    events = await events_of(scripted(tone(0.8)), packaging, response_format=format, speed=2)
    audio = [event for event in events if isinstance(event, Audio)]
    ends = np.cumsum([event.seconds for event in audio])
    assert [event.offset for event in audio] == pytest.approx([0, *ends[:-1]])
    assert ends[-1] == pytest.approx(3 * 0.8 / 2) and all(event.data for event in audio)
    assert isinstance(events[-1], Done) and events[-1].usage.output_tokens == 30
    if packaging in ("file", "segment_files"):
        assert len(audio) == (1 if packaging == "file" else 3)


@pytest.mark.parametrize("format", ["wav", "flac"])
async def test_each_segment_can_be_a_whole_file_between_its_start_and_end(format):
    events = await events_of(scripted(tone(0.8)), "segment_files", response_format=format)
    assert list(map(type, events)) == [SegmentStart, Audio, SegmentEnd] * 3 + [Done]
    for audio in events[1:-1:3]:
        assert np.array_equal(soundfile.read(io.BytesIO(audio.data), dtype="int16")[0], tone(0.8))


async def test_the_engine_s_deadline_allows_for_what_the_codec_holds_back():
    service = scripted(None)
    utterance = service.speak(await resolve_for(service, response_format="mp3"), "Hello.")
    heard = Heard(utterance, service.output(utterance))
    await settle()
    service.engine.play(0, tone(0.16))
    await settle()
    playable = (len(decode(heard.pcm, "mp3")[0]) - 1105) / 24_000
    assert utterance.clock.seconds_sent == pytest.approx(playable) and playable < 0.16
    (retime,) = service.engine.sent(Retime)
    assert retime.starts_at + 0.16 == pytest.approx(utterance.clock.runs_dry_at, abs=1e-6)
    utterance.cancel()


async def test_a_cancel_at_any_moment_ends_the_events_and_frees_the_worker():
    service = scripted(tone(1.6))
    resolved = await resolve_for(service, response_format="mulaw")
    for seed in range(40):
        utterance = service.speak(resolved, "Hello.")
        heard = Heard(utterance, service.output(utterance))
        for _ in range(random.Random(seed).randrange(12)):
            await asyncio.sleep(0)
        heard.output.cancel()
        before = list(heard.events)
        await heard.task
        assert heard.events == before and not service.engine.busy, seed
        assert not service._admission._admitted, seed


async def test_nearly_dry_listeners_go_first_then_newcomers_then_the_rest_by_deadline():
    queue, order, now = EncodeQueue(), [], time.monotonic()
    deadlines = {"far": now + 900, "new": None, "near": now + 600, "newer": None, "dry": now}
    await asyncio.gather(*(queue.run(partial(order.append, n), d) for n, d in deadlines.items()))
    assert order == ["dry", "new", "newer", "near", "far"]


async def test_work_that_fails_or_is_cancelled_costs_other_work_nothing():
    queue, ran = EncodeQueue(), []
    failing = queue.run(lambda: 1 / 0, None)
    queue.run(lambda: ran.append("cancelled"), None).cancel()
    assert await queue.run(lambda: "fine", None) == "fine"
    assert isinstance(failing.exception(), ZeroDivisionError) and not ran


async def test_the_event_loop_turns_while_much_work_waits():
    queue = EncodeQueue()
    work = [queue.run(partial(time.sleep, 0.005), None) for _ in range(10)]
    await work[0]
    assert not work[-1].done()
    await work[-1]


@dataclass(eq=False)
class Listener:
    spec: AudioSpec = MP3
    is_listening: bool = True


def admission_for(listeners, max_waiting):
    """One that has measured MP3 to cost so much that this many listeners fit."""
    gate = EncodingAdmission(max_waiting)
    for _ in range(2000):
        gate.observe(MP3, 0.1, 0.1 * admission.MAX_LOAD / (listeners + 0.5))
    return gate


async def test_newcomers_wait_for_the_core_in_order_and_the_rest_are_refused():
    gate, listeners = admission_for(4, max_waiting=2), [Listener() for _ in range(7)]
    entering = [asyncio.create_task(gate.enter(listener)) for listener in listeners]
    await settle()
    assert [task.done() for task in entering] == [True] * 4 + [False] * 2 + [True]
    assert entering[6].exception().code == "overloaded"
    gate.leave(listeners[0])
    await entering[4]
    assert not entering[5].done()
    listeners[1].is_listening = False  # a socket that waits for text takes no share
    await entering[5]


async def test_a_newcomer_gives_up_after_the_longest_wait(monkeypatch):
    monkeypatch.setattr(admission, "QUEUE_SECONDS", 0.01)
    gate = admission_for(1, max_waiting=1)
    await gate.enter(Listener())
    for _ in range(2):
        with pytest.raises(RequestError, match="full"):
            await gate.enter(Listener())
    assert not gate._waiting


async def test_plain_pcm_and_files_never_wait_for_the_core():
    service = scripted()
    service._admission = gate = admission_for(1, max_waiting=0)
    await gate.enter(Listener())

    async def speak(paced, format):
        resolved = await resolve_for(service, response_format=format)
        return [
            event async for event in service.output(service.speak(resolved, "Hi.", paced=paced))
        ]

    assert await speak(True, "pcm") and await speak(False, "mp3")
    with pytest.raises(RequestError, match="full"):
        await speak(True, "mp3")


async def test_a_slow_turn_of_the_loop_is_forgotten_once_the_queue_has_been_idle(monkeypatch):
    now = 1000.0
    monkeypatch.setattr("motet.speech.encode_queue.time", SimpleNamespace(monotonic=lambda: now))
    queue = EncodeQueue()
    slow = queue.run(bytes, None)
    now += 1
    await slow
    assert queue.turn_seconds == pytest.approx(0.2)
    now += 60
    assert queue.turn_seconds == 0
    await queue.run(bytes, None)
    assert queue.turn_seconds == 0
