"""What counts towards a full engine, and whose cache a clip came from."""

import asyncio
from dataclasses import replace

import pytest

from motet.engine.messages import Encode, Encoded
from motet.errors import RequestError
from tests.engine.simulation import job
from tests.speech.scripted import BASE, RATE, scripted, tone, wav

CLIP = wav(tone(1.5))


def encode(service, digest):
    (checkpoint,) = service.engine.checkpoints
    work = service.clips.encode(checkpoint, CLIP, digest, 0.0, "ref_audio", lambda _: None)
    return asyncio.create_task(work)


async def until_sent(engine, count):
    while len(engine.sent(Encode)) < count:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


async def test_clips_take_places_from_before_they_are_decoded_until_they_are_encoded():
    service = scripted(model=BASE)
    engine = service.engine
    engine.info, engine.encodes_at_once = replace(engine.info, max_streams=2), False
    *kept, surplus = (encode(service, digest) for digest in "abc")
    with pytest.raises(RequestError, match="full"):
        await surplus
    await until_sent(engine, 2)
    assert engine.full
    for command in engine.sent(Encode):
        engine.answer(command)
    await asyncio.gather(*kept)
    assert not engine.full


async def test_files_and_later_segments_take_no_listeners_place():
    engine = scripted(None).engine
    for _ in range(100):
        engine.generate(job([1], 1, paced=False))
        engine.generate(job([1], 1, continuation=True))
    for _ in range(engine.info.max_streams):
        engine.generate(job([1], 1))
    with pytest.raises(RequestError, match="full"):
        engine.generate(job([1], 1))


async def test_a_clip_that_the_engine_had_from_another_worker_counts_as_a_hit():
    service, lookups = scripted(model=BASE), []
    engine = service.engine
    engine.encodes_at_once, service.clips.on_lookup = False, lookups.append
    task = encode(service, "a")
    await until_sent(engine, 1)
    engine._route(Encoded(engine.sent(Encode)[0].id, engine.prompter.blank_clip(RATE), cached=True))
    await task
    assert lookups == ["hit"]
