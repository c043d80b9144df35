import random

import numpy as np
import pytest

from motet.audio.silence import SilenceGate
from motet.engine.messages import Cancel, Retime
from motet.errors import RequestError
from motet.speech.events import SegmentEnd
from tests.speech.scripted import (
    BASE,
    CUSTOM,
    HIGGS,
    MOSS,
    RATE,
    Heard,
    hear,
    hush,
    prompter,
    resolve_for,
    scripted,
    seconds,
    settle,
    tone,
)


def take(*parts):
    return np.concatenate(parts)


async def test_room_tone_after_the_words_is_stopped_and_the_slot_freed():
    service = scripted(None)
    heard = Heard(service.speak(await resolve_for(service), "Hello there."))
    await settle()
    service.engine.play(0, take(tone(0.8), hush(3.2)))
    await heard.task
    assert heard.events[-1] == SegmentEnd(0, "guard")
    assert (heard.utterance.guard_stops, seconds(heard.pcm)) == (["silence"], 1.8)
    assert service.engine.sent(Cancel) == [Cancel(service.engine.ids[0])]
    assert not service.engine.busy


async def test_babble_is_stopped_at_six_seconds_and_one_a_token():
    heard = await hear(scripted(tone(40)), "1次")
    allowed = 6 + prompter(CUSTOM).count_tokens("1次")
    assert seconds(heard.pcm) == pytest.approx(allowed, abs=0.041)
    assert (heard.utterance.finish_reason, heard.utterance.guard_stops) == ("guard", ["overrun"])
    assert heard.utterance.usage.output_tokens == seconds(heard.pcm) * 12.5


async def test_slow_speech_with_long_pauses_is_left_whole():
    text = "No. Never. Not again."
    slow = take(*[tone(0.8), hush(2.8)] * 3, tone(0.8), hush(1.6))
    assert len(slow) / RATE > 0.5 * prompter(CUSTOM).count_tokens(text)
    heard = await hear(scripted(slow), text)
    assert (heard.pcm, heard.utterance.finish_reason) == (slow.tobytes(), "stop")


async def test_later_segments_go_on_after_a_guard_and_the_worst_reason_counts():
    service = scripted(take(tone(0.8), hush(8)), tone(0.8))
    heard = await hear(service, "Some words here. " * 50)
    ends = [event for event in heard.events if isinstance(event, SegmentEnd)]
    assert ends == [SegmentEnd(0, "guard"), SegmentEnd(1, "stop")]
    assert heard.utterance.finish_reason == "guard"


async def test_max_new_tokens_is_summed_over_segments_and_reported_as_length():
    for budget in (10, 14):
        heard = await hear(scripted(tone(0.8)), "Some words here. " * 100, max_new_tokens=budget)
        assert (heard.utterance.usage.output_tokens, heard.utterance.finish_reason) == (
            budget,
            "length",
        )
        assert seconds(heard.pcm) == budget * 0.08


async def test_a_requested_duration_is_allowed_half_as_much_again():
    heard = await hear(scripted(tone(80), model=MOSS), "Hi.", duration_tokens=500)
    assert seconds(heard.pcm) == 60


@pytest.mark.parametrize("failure", [hush(4), hush(0)], ids=["silence", "no audio"])
async def test_a_failure_that_nobody_heard_is_tried_again_and_the_seed_replays_that(failure):
    service, replay = scripted(failure, tone(0.8)), scripted(failure, tone(0.8))
    heard = await hear(service)
    assert (heard.pcm, heard.utterance.finish_reason) == (tone(0.8).tobytes(), "stop")
    await hear(replay, seed=heard.utterance.seed)
    first, second = (job.sampling.seed for job in service.engine.jobs)
    assert first != second and [job.sampling.seed for job in replay.engine.jobs] == [first, second]


@pytest.mark.parametrize("fields", [{}, {"seed": 1}])
async def test_there_is_one_retry_at_most(fields):
    service = scripted(hush(4))
    heard = await hear(service, **fields)
    assert (len(service.engine.jobs), heard.utterance.finish_reason) == (2, "guard")
    assert seconds(heard.pcm) == 0.02


async def test_babble_is_taken_back_from_a_file_but_not_from_a_listener():
    heard = await hear(scripted(tone(40), tone(0.8)), paced=False)
    assert (heard.pcm, heard.utterance.finish_reason) == (tone(0.8).tobytes(), "stop")
    heard = await hear(scripted(tone(40), tone(0.8)), paced=True)
    assert heard.utterance.finish_reason == "guard"


@pytest.mark.parametrize("fields", [{}, {"raw": True}])
async def test_no_audio_at_all_is_a_failure(fields):
    with pytest.raises(RequestError) as failure:
        await hear(scripted(hush(0)), **fields)
    assert failure.value.code == "generation_failed"


async def test_too_few_steps_for_a_first_frame_are_the_caller_s_mistake():
    service = scripted(None, model=MOSS)
    heard = Heard(service.speak(await resolve_for(service, max_new_tokens=3), "Hello."))
    await settle()
    service.engine.finish(0, frames=0, reason="length")
    with pytest.raises(RequestError) as refusal:
        await heard.task
    assert (refusal.value.code, refusal.value.param) == ("invalid_value", "max_new_tokens")


@pytest.mark.parametrize("lead", [0, 0.01, 0.08, 0.16, 0.17, 0.7])
async def test_the_lead_in_is_trimmed_and_a_soft_first_consonant_kept(lead):
    word = take(tone(0.02, dbfs=-55, hertz=5000), tone(0.04, dbfs=-45, hertz=5000), tone(0.5))
    heard = await hear(scripted(take(hush(lead), word)))
    assert heard.pcm == word.tobytes()


async def test_the_engine_is_told_how_far_trimming_has_put_it_behind(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    service = scripted(take(hush(0.42), tone(0.38)))
    await hear(service, speed=2)
    assert service.engine.sent(Retime)[-1].starts_at == pytest.approx(100 - 0.4 / 2)


@pytest.mark.parametrize(
    ("prebuffer", "chunks"), [(0.01, [0.05, 0.08, 0.08]), (0.1, [0.13, 0.08]), (0.8, [0.21])]
)
async def test_playback_starts_once_trimming_leaves_the_prebuffer(prebuffer, chunks):
    service = scripted(None, frames_a_chunk=1)
    heard = Heard(service.speak(await resolve_for(service), "Hello."))
    await settle()
    for frame in np.split(take(hush(0.05), tone(0.19)), 3):
        service.engine.play(0, frame, prebuffer)
        await settle()
    service.engine.finish(0)
    await heard.task
    assert [seconds(event) for event in heard.events if isinstance(event, bytes)] == chunks


async def test_pauses_that_a_models_own_tags_ask_for_are_kept():
    said = take(hush(4), tone(0.4), hush(4), tone(0.4))
    heard = await hear(
        scripted(said, model=MOSS), "[pause 4s] One [pause 4s] two.", text_format="plain"
    )
    assert (heard.pcm, heard.utterance.finish_reason) == (said.tobytes(), "stop")
    heard = await hear(
        scripted(said[3 * RATE :], model=MOSS), "One [pause 4s] two.", text_format="plain"
    )
    assert seconds(heard.pcm) == 4.82


@pytest.mark.parametrize("text", [".", "…", "🙂", " -- ** _", "." * 2000])
async def test_nothing_to_say_is_brief_silence_and_runs_no_model(text):
    service = scripted()
    heard = await hear(service, text)
    assert (heard.pcm, heard.utterance.finish_reason) == (bytes(4800), "stop")
    assert service.engine.commands == []


async def test_a_tag_alone_is_something_to_say():
    heard = await hear(scripted(model=HIGGS), "<|sfx:cough|>")
    assert heard.pcm == tone(0.8).tobytes()


async def test_raw_is_exactly_one_untouched_generation():
    said = take(hush(4), tone(40))
    for text in (" Many words. " * 100, "."):
        service = scripted(said)
        heard = await hear(service, text, raw=True, seed=-7, max_new_tokens=600)
        (job,) = service.engine.jobs
        assert (heard.pcm, heard.texts) == (said.tobytes(), [text])
        assert (job.sampling.seed, job.max_steps) == (-7, 600)


@pytest.mark.parametrize(
    ("model", "spelling"),
    [(CUSTOM, "<|im_end|>"), (BASE, "<|im_start|>"), (MOSS, "<|im_end|>"), (HIGGS, "<|audio|>")],
)
def test_a_special_token_s_spelling_stays_text(model, spelling):
    assert prompter(model).count_tokens(spelling) > 2


def test_the_gate_passes_the_same_audio_for_any_chunking():
    def gated(samples, frames):
        gate, sent, start = SilenceGate(RATE, 1920), b"", 0
        while start < len(samples) and not gate.dead:
            end = start + 1920 * next(frames)
            sent, start = sent + gate.push(samples[start:end].tobytes()), end
        return sent + gate.finish(gate.dead), gate.dead, gate.position

    sounds, deaths = {hush: hush(3.3), tone: tone(3.3)}, 0
    for seed in range(60):
        rng = random.Random(seed)
        lengths = [0.005, 0.1, 0.99, 1.01, 2.99, 3, 3.3]
        parts = [
            sounds[rng.choice([hush, tone])][: round(RATE * rng.choice(lengths))] for _ in "abcd"
        ]
        samples = take(*parts)
        whole = gated(samples, iter([1000]))
        assert gated(samples, iter(lambda rng=rng: rng.randint(1, 12), 0)) == whole, seed
        assert whole[0] and whole[0] in samples.tobytes(), seed
        deaths += whole[1]
    assert 10 < deaths < 50
