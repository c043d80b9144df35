import asyncio
import random

import numpy as np
import pytest

from motet.engine.messages import Failed, Feed, Release
from motet.errors import RequestError
from motet.models.prompt import Script
from motet.speech.events import Flushed, SegmentEnd, SegmentStart
from motet.text.segment import Segment
from motet.text.splitter import weight
from tests.speech.scripted import (
    CUSTOM,
    DESIGN,
    HIGGS,
    MOSS,
    Heard,
    hear,
    prompter,
    resolve_for,
    scripted,
    settle,
    tone,
)

LONG = " ".join(f"This is sentence number {n} of many." for n in range(100))


async def listen(service, granularity="sentence", **fields):
    return Heard(service.open(await resolve_for(service, **fields), granularity))


@pytest.mark.parametrize("text", [LONG, "and so on — " * 200, "x" * 1500, "没有标点的中文" * 99])
@pytest.mark.parametrize("paced", [True, False])
async def test_long_text_is_spoken_in_order_with_nothing_lost(text, paced):
    service = scripted(*(tone(0.08, hertz=100 * n) for n in range(1, 9)))
    heard = await hear(service, text, paced)
    count, jobs = len(heard.texts), service.engine.jobs
    assert "".join(heard.texts).replace(" ", "") == text.replace(" ", "")
    assert count > 1 and max(map(weight, heard.texts)) <= 600
    assert heard.pcm == b"".join(tone(0.08, hertz=100 * (n + 1)).tobytes() for n in range(count))
    assert [(job.continuation, job.paced) for job in jobs] == [(n > 0, paced) for n in range(count)]
    assert heard.utterance.usage.input_tokens == sum(len(job.prompt.rows) for job in jobs)
    assert (heard.utterance.usage.output_tokens, heard.utterance.queue_seconds) == (count, 0.25)


async def test_a_seed_gives_the_same_jobs_whole_or_piece_by_piece():
    whole, pieces = scripted(), scripted()
    await hear(whole, LONG, seed=2**63 - 1)
    heard = await listen(pieces, "none", seed=2**63 - 1)
    for start in range(0, len(LONG), 7):
        heard.utterance.write(LONG[start : start + 7])
        await asyncio.sleep(0)
    heard.utterance.end()
    await heard.task
    one, other = (
        [(job.sampling.seed, job.prompt.rows.tobytes()) for job in service.engine.jobs]
        for service in (whole, pieces)
    )
    assert one == other
    assert len({np.int64(seed) for seed, _ in one}) == len(one)


async def test_the_next_sentence_is_made_while_this_one_plays_and_no_more():
    service = scripted(None)
    heard, engine = await listen(service), service.engine
    heard.utterance.write("One. Two. Three. Four. ")
    await settle()
    assert len(engine.jobs) == 1
    engine.play(0, tone(30)[:96_000])
    await settle()
    assert len(engine.jobs) == 2
    assert engine.jobs[0].starts_at is None and engine.jobs[1].starts_at > heard.utterance.text_at
    heard.utterance.cancel()


async def test_a_long_segment_takes_a_second_slot_only_near_its_end():
    service = scripted(None)
    heard = Heard(service.speak(await resolve_for(service), LONG))
    await settle()
    for expected in (1, 2):
        service.engine.play(0, tone(20))
        await settle()
        assert len(service.engine.jobs) == expected
    heard.utterance.cancel()


async def test_a_file_keeps_a_bounded_batch_running():
    service = scripted(None)
    heard = Heard(service.speak(await resolve_for(service), LONG * 10, paced=False, at_once=5))
    await settle()
    assert service.engine.busy == 1
    service.engine.play(0, tone(0.16))
    await settle()
    assert service.engine.busy == 5
    for index in (3, 2, 1, 0):
        assert len(service.engine.jobs) == 5
        service.engine.play(index, tone(0.16))
        service.engine.finish(index)
        await settle()
    assert len(heard.texts) == 4 and service.engine.busy <= 5
    service.engine.play(4, tone(0.16))
    await settle()
    assert service.engine.busy == 5
    heard.utterance.cancel()


@pytest.mark.parametrize("model", [MOSS, HIGGS])
@pytest.mark.parametrize("paced", [True, False])
async def test_an_invented_speaker_is_held_by_the_first_segment(model, paced):
    service = scripted(tone(40), tone(0.8), model=model, frames_a_chunk=50)
    heard = await hear(service, LONG, paced)
    capabilities = service.engine.prompter.capabilities
    anchor = prompter(model).blank_clip(capabilities.sample_rate)
    anchor = type(anchor)(
        np.ones((round(15 / capabilities.frame_seconds), anchor.codes.shape[1]), np.int32)
    )
    assert len(heard.texts) > 2
    for n, (text, job) in enumerate(zip(heard.texts, service.engine.jobs, strict=True)):
        expected = prompter(model).prompt(Script(text, clip=anchor if n else None))
        assert np.array_equal(job.prompt.rows, expected.rows)


async def test_a_designed_voice_is_split_only_where_the_context_forces_it():
    assert len((await hear(scripted(model=DESIGN, context=32768), LONG)).texts) == 1
    assert len((await hear(scripted(model=DESIGN, context=20000), LONG)).texts) == 2


async def test_segments_shrink_to_fit_a_small_context():
    service = scripted(context=400)
    heard = await hear(service, LONG)
    for text, job in zip(heard.texts, service.engine.jobs, strict=True):
        assert len(job.prompt.rows) + len(text) / 15 * 12.5 < 400


async def test_tags_that_colour_a_generation_last_across_segments():
    service = scripted(model=HIGGS)
    heard = await listen(service)
    whisper, awe, fear = "<|style:whispering|>", "<|emotion:awe|>", "<|emotion:fear|>"
    heard.utterance.write(f"{whisper}{awe}One <|sfx:cough|>. Two. {fear}Three. Four.")
    heard.utterance.end()
    await heard.task
    meant = [f"{whisper}{awe}Two.", f"{whisper}{fear}Three.", f"{whisper}{fear}Four."]
    for text, job in zip(meant, service.engine.jobs[1:], strict=True):
        plain = prompter(HIGGS).prompt(Script(text)).rows[1:]
        assert np.array_equal(job.prompt.rows[-len(plain) :], plain)


async def test_flushes_follow_their_audio_and_empty_pieces_are_skipped():
    heard = await listen(scripted(tone(0.08)))
    utterance, pcm = heard.utterance, tone(0.08).tobytes()
    utterance.write("One. ...  \nTwo")
    utterance.flush()
    utterance.write(".")
    utterance.flush()
    utterance.end()
    await heard.task
    first, second = (
        [SegmentStart(n, Segment(text, text, start, start + len(text))), pcm, SegmentEnd(n, "stop")]
        for n, text, start in [(0, "One.", 0), (1, "Two", 11)]
    )
    assert heard.events == [*first, *second, Flushed(), Flushed()]


async def test_a_flood_of_empty_pieces_lets_others_run():
    heard = await listen(scripted())
    heard.utterance.write("! " * 1000 + "Hello.")
    heard.utterance.end()
    await asyncio.sleep(0)
    assert heard.utterance.unspoken > 1000
    await heard.task
    assert heard.texts == ["Hello."]


async def test_words_are_fed_whole_into_one_generation():
    service = scripted()
    heard = await listen(service, "token")
    for piece in ["Hel", "lo the", "re. It costs 3.", "50"]:
        heard.utterance.write(piece)
        await settle()
    heard.utterance.end()
    await heard.task
    more, (job,) = prompter(CUSTOM).more, service.engine.jobs
    words = [more(word, False) for word in (" there.", " It", " costs", " 3.50")]
    assert [feed.ids for feed in service.engine.sent(Feed)] == [*words, more("", True)]
    assert job.prompt.live and len(heard.texts) == 1


async def test_a_generation_fed_by_word_ends_at_a_full_stop_within_the_segment_size():
    service = scripted()
    heard = await listen(service, "token")
    heard.utterance.write(LONG)
    heard.utterance.end()
    await heard.task
    feeds = service.engine.sent(Feed)
    last_words = {feeds[n - 1].ids for n, feed in enumerate(feeds) if feed.final}
    assert last_words == {prompter(CUSTOM).more(" many.", False)}
    assert len(LONG) / 600 <= len(service.engine.jobs) <= len(LONG) / 450 + 1


async def test_a_starved_generation_is_flushed_unasked(monkeypatch):
    monkeypatch.setattr("motet.speech.utterance.STARVED_SECONDS", 0.01)
    service = scripted()
    heard = await listen(service, "token")
    heard.utterance.write("Hello there")
    async with asyncio.timeout(60):
        while SegmentEnd(0, "stop") not in heard.events:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    heard.utterance.end()
    await heard.task
    assert Flushed() not in heard.events and not service.engine.busy


async def test_unspoken_text_is_bounded_and_a_refused_piece_changes_nothing():
    service = scripted(None)
    heard = await listen(service)
    heard.utterance.write("a" * 19_999)
    await settle()
    with pytest.raises(RequestError) as refusal:
        heard.utterance.write("bb")
    assert (refusal.value.code, heard.utterance.unspoken) == ("input_too_long", 19_999)
    heard.utterance.cancel()


async def test_a_failure_comes_in_its_turn_and_frees_everything():
    service = scripted(None)
    heard, engine = await listen(service), service.engine
    heard.utterance.write("One. Two. Three. ")
    await settle()
    engine.play(0, tone(0.16))
    await settle()
    engine._route(Failed(engine.ids[1], "generation_failed", "NaN."))
    engine.finish(0)
    with pytest.raises(RequestError, match="NaN"):
        await heard.task
    assert heard.events[-1] == SegmentEnd(0, "stop") and not engine.busy


async def test_only_new_work_is_refused_by_a_full_engine():
    service = scripted(None)
    first, *others = [await listen(service) for _ in range(17)]
    for heard in (first, *others):
        heard.utterance.write("One. Two. ")
    with pytest.raises(RequestError) as refusal:
        await others[-1].task
    assert refusal.value.code == "overloaded"
    service.engine.play(0, tone(0.16))
    await settle()
    assert service.engine.busy == 17
    for heard in (first, *others):
        heard.utterance.cancel()


async def test_a_cancel_at_any_moment_ends_the_events_and_leaves_nothing():
    before, said = asyncio.all_tasks(), tone(0.48)
    for seed in range(120):
        rng, service = random.Random(seed), scripted(said)
        resolved = await resolve_for(service)
        if rng.random() < 0.5:
            utterance = service.speak(resolved, LONG, paced=rng.random() < 0.5)
        else:
            utterance = service.open(resolved, rng.choice(["sentence", "token"]))
            utterance.write(LONG[:200])
        events, left = aiter(utterance), rng.randrange(12)
        for _ in range(left):
            waiting = asyncio.ensure_future(anext(events, None))
            await asyncio.sleep(0)
            for _ in range(rng.randrange(6)):
                await asyncio.sleep(0)
            if not waiting.done():
                utterance.cancel()
                assert await waiting is None, seed
        utterance.cancel()
        assert not service.engine.busy, seed
        assert [event async for event in events] == [], seed
    await settle()
    assert asyncio.all_tasks() == before


async def test_a_cancelled_utterance_reports_what_it_used():
    service = scripted(None)
    heard = Heard(service.speak(await resolve_for(service), "Hello there."))
    await settle()
    service.engine.play(0, tone(3.04))
    await settle()
    heard.utterance.cancel()
    usage = heard.utterance.usage
    assert (usage.input_tokens, usage.output_tokens) == (
        len(service.engine.jobs[0].prompt.rows),
        38,
    )


async def test_the_engine_keeps_room_for_a_listener_exactly_until_the_utterance_is_over():
    service = scripted()
    await hear(service, LONG)
    *earlier, last = service.engine.jobs
    assert last.last and not any(job.last for job in earlier) and not service.engine.sent(Release)
    heard = await listen(service)
    heard.utterance.write("One. ")
    await settle()
    heard.utterance.end()
    await heard.task
    job = service.engine.jobs[-1]
    assert not job.last and service.engine.sent(Release) == [Release(job.utterance)]
    assert job.utterance != last.utterance


@pytest.mark.parametrize("model", [CUSTOM, HIGGS])
async def test_frames_per_character_limits_each_segment_by_its_own_text(model):
    service = scripted(tone(60), model=model, frames_a_chunk=50)
    heard = await hear(service, LONG[:1000], frames_per_character=0.5)
    extra = service.engine.prompter.capabilities.extra_steps
    expected = [round(len(text) / 2) + extra for text in heard.texts]
    assert [job.max_steps for job in service.engine.jobs] == expected and len(expected) == 2
    assert (heard.utterance.finish_reason, heard.utterance.guard_stops) == ("length", [])
