"""All requests share one limit on the audio that has not been sent."""

import asyncio

import pytest

from motet.errors import RequestError
from motet.speech import memory
from motet.speech.events import Audio
from tests.speech.scripted import Heard, resolve_for, scripted, seconds, settle, tone

BYTES_A_SECOND = 48_000


@pytest.fixture(autouse=True)
def limit(monkeypatch):
    monkeypatch.setattr(memory, "MAX_HELD_BYTES", 10 * BYTES_A_SECOND)
    monkeypatch.setattr(memory, "CHECK_SECONDS", 0)


async def output_of(service, text, packaging):
    utterance = service.speak(await resolve_for(service), text, paced=packaging == "stream")
    return service.output(utterance, packaging)


async def first_audio(events):
    while not isinstance(event := await anext(events), Audio):
        pass
    return event


async def test_a_file_is_refused_while_another_that_waits_for_its_reader_has_the_room():
    service, text = scripted(tone(0.8)), "Hi. [pause 6s]"
    with await output_of(service, text, "file") as unread:
        events = aiter(unread)
        assert (await first_audio(events)).seconds == pytest.approx(6.8)
        with pytest.raises(RequestError) as refusal:
            await first_audio(aiter(await output_of(service, text, "file")))
        assert refusal.value.code == "overloaded"
    with await output_of(service, text, "file") as later:
        assert (await first_audio(aiter(later))).seconds == pytest.approx(6.8)


async def test_a_file_that_can_never_fit_is_refused_at_once_but_can_be_streamed():
    service, text = scripted(tone(0.8)), "Hi. [pause 10s] " * 3
    with pytest.raises(RequestError, match="Ask for a stream") as refusal:
        await first_audio(aiter(await output_of(service, text, "file")))
    assert refusal.value.code == "input_too_long" and not service.engine.busy
    stream = await output_of(service, text, "stream")
    heard = Heard(stream.utterance, stream)
    await heard.task
    assert seconds(heard.pcm) == pytest.approx(3 * 10.8)


async def test_a_reader_who_is_slower_than_playback_gives_way_and_a_listener_does_not():
    service, streams = scripted(None), []
    for index, unread_seconds in enumerate([8, 4]):
        output = await output_of(service, "Hello.", "stream")
        events = aiter(output)
        reading = asyncio.create_task(first_audio(events))
        await settle()
        service.engine.play(index, tone(0.16))
        await reading
        output.utterance.clock.runs_dry_at += -1000 if index else 1000
        service.engine.play(index, tone(unread_seconds))
        service.engine.finish(index)
        streams.append((output, events))
    await settle()
    (_, listener), (slow_output, slow) = streams
    assert slow_output.held_bytes == 0
    with pytest.raises(RequestError, match="too much audio"):
        await first_audio(slow)
    rest = [event.seconds async for event in listener if isinstance(event, Audio)]
    assert sum(rest) == pytest.approx(8)
