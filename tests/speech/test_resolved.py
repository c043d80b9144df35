import asyncio
import base64

import numpy as np
import pytest
from tokenizers import Tokenizer

from motet.audio import clips
from motet.engine.messages import Cancel, Encode
from motet.errors import RequestError
from motet.models.prompt import SamplingParams
from motet.speech.clip_cache import ClipCache
from motet.speech.request import SpeechRequest
from motet.text.languages import _NAMES
from tests.speech.scripted import (
    BASE,
    CUSTOM,
    DESIGN,
    HIGGS,
    MOSS,
    MOSS_DESIGN,
    RATE,
    SMALL,
    hear,
    prompter,
    resolve_for,
    scripted,
    settle,
    tone,
    wav,
)

LOW, HIGH = wav(tone(2, hertz=150)), wav(tone(2, hertz=300))


def uri(clip):
    return "data:audio/wav;base64," + base64.b64encode(clip).decode()


@pytest.mark.parametrize(
    ("model", "fields", "code", "param"),
    [
        (SMALL, {"instructions": "Softly."}, "unsupported_parameter", "instructions"),
        (CUSTOM, {"ref_audio": uri(LOW)}, "unsupported_parameter", "ref_audio"),
        (CUSTOM, {"duration_tokens": 9}, "unsupported_parameter", "duration_tokens"),
        (CUSTOM, {"channels": 2}, "unsupported_parameter", "channels"),
        (CUSTOM, {"task_type": "Base"}, "invalid_value", "task_type"),
        (CUSTOM, {"language": "klingon"}, "invalid_value", "language"),
        (CUSTOM, {"voice": "../bob"}, "voice_not_found", "voice"),
        (HIGGS, {"language": "en"}, "unsupported_parameter", "language"),
        (MOSS, {"subtalker_top_k": 3}, "unsupported_parameter", "subtalker_top_k"),
        (MOSS, {"duration_tokens": 10**30}, "invalid_value", "duration_tokens"),
        (MOSS_DESIGN, {}, "voice_required", "instructions"),
        (MOSS_DESIGN, {"ref_audio": uri(LOW)}, "unsupported_parameter", "ref_audio"),
        (BASE, {"voice": "alloy"}, "voice_required", "voice"),
        (BASE, {"ref_audio": "https://example.com/a.wav"}, "invalid_value", "ref_audio"),
        (BASE, {"ref_audio": "clips/a.wav"}, "invalid_value", "ref_audio"),
        (BASE, {"ref_audio": "data:audio/wav;base64,@@"}, "invalid_audio", "ref_audio"),
        (
            BASE,
            {"ref_audio": uri(LOW), "x_vector_only_mode": False},
            "invalid_value",
            "x_vector_only_mode",
        ),
    ],
    ids=lambda value: getattr(value, "name", None),
)
async def test_what_the_model_cannot_honour_never_reaches_the_engine(model, fields, code, param):
    service = scripted(model=model)
    with pytest.raises(RequestError) as refusal:
        await hear(service, **fields)
    assert (refusal.value.code, refusal.value.param) == (code, param)
    assert service.engine.commands == []


@pytest.mark.parametrize("model", [SMALL, HIGGS])
async def test_neutral_values_always_pass(model):
    service, neutral = scripted(model=model), {"language": "Auto", "instructions": ""}
    resolved = await resolve_for(service, **neutral, repetition_penalty=1)
    assert (resolved.script, resolved.ignored) == ((await resolve_for(service)).script, ())


@pytest.mark.parametrize("spelling", ["English", "en", "EN-us", "en_GB"])
async def test_a_language_has_many_spellings(spelling):
    resolved = await resolve_for(scripted(), language=spelling, task_type="customvoice")
    assert resolved.script.language == "english"


async def test_every_language_of_every_family_has_a_code():
    assert {*prompter(MOSS).capabilities.languages, *prompter(CUSTOM).capabilities.languages} <= {
        *_NAMES.values()
    }
    resolved = await resolve_for(scripted(model=MOSS), language="Persian (Farsi)")
    assert resolved.script.language == "persian"


async def test_sampling_fields_reach_their_stage_and_greedy_reaches_both():
    service = scripted()
    main = {"temperature": 0.5, "top_k": -1, "top_p": 0.7, "repetition_penalty": 1.3}
    sub = {"subtalker_temperature": 0.4, "subtalker_top_k": 7, "subtalker_top_p": 0.6}
    resolved = await resolve_for(service, **main, **sub)
    assert resolved.sampling == (SamplingParams(0.5, 0, 0.7, 1.3), SamplingParams(0.4, 7, 0.6))
    resolved = await resolve_for(service, temperature=0, **sub)
    assert [params.temperature for params in resolved.sampling] == [0, 0]
    default = service.engine.prompter.capabilities.sampling
    assert (await resolve_for(service)).sampling == (default.main, default.secondary)


async def test_the_way_to_cut_live_text_follows_the_model_and_the_options():
    assert (await resolve_for(scripted())).granularity(None) == "sentence"
    assert (await resolve_for(scripted(model=DESIGN))).granularity(None) == "none"
    raw = await resolve_for(scripted(), raw=True)
    assert raw.granularity(None) == "none"
    for resolved, asked in [(raw, "sentence"), (await resolve_for(scripted(model=MOSS)), "token")]:
        with pytest.raises(RequestError) as refusal:
            resolved.granularity(asked)
        assert refusal.value.param == "split_granularity"


async def test_a_prompt_that_can_never_fit_is_refused_before_its_clip_is_encoded():
    service = scripted(model=MOSS, context=400)
    for fields in [{"ref_audio": uri(wav(tone(30)))}, {"ref_audio": uri(LOW), "raw": True}]:
        with pytest.raises(RequestError) as refusal:
            await service.resolve(SpeechRequest.parse({"input": "Many words. " * 99} | fields))
        assert refusal.value.code == "input_too_long"
    assert service.engine.commands == []


async def test_a_plan_keeps_none_of_a_request_s_bulk():
    bulk = {"ref_audio": uri(LOW), "model": "m" * 9999, "unknown": "u" * 9999}
    resolved = await resolve_for(scripted(model=BASE), **bulk, speed=2, sample_rate=16000)
    assert len(resolved.options.model_dump_json()) < 1000
    assert (resolved.options.speed, resolved.options.rate, resolved.ignored) == (
        2,
        16000,
        ("unknown",),
    )


async def test_a_transcript_that_has_no_use_is_reported():
    for model, fields in [(MOSS, {"duration_tokens": 20}), (BASE, {"x_vector_only_mode": True})]:
        resolved = await resolve_for(
            scripted(model=model), ref_audio=uri(LOW), ref_text="Hi.", **fields
        )
        assert (resolved.ignored, resolved.script.ref_text) == (("ref_text",), None)


async def test_a_clip_that_will_be_continued_gets_half_a_second_of_silence_unless_raw():
    service = scripted(model=BASE)
    for fields in ({}, {"raw": True}):
        await resolve_for(service, ref_audio=uri(LOW), ref_text="Hi.", **fields)
    padded, plain = (encode.samples for encode in service.engine.sent(Encode))
    assert np.array_equal(padded, np.concatenate([plain, np.zeros(RATE // 2)]))


@pytest.mark.parametrize("model", [BASE, MOSS, HIGGS])
async def test_a_voice_is_known_by_its_clip_and_never_by_a_name(model, tmp_path):
    service = scripted(model=model, folder=tmp_path)

    async def codes(**fields):
        return (await resolve_for(service, **fields)).script.clip.codes.tobytes()

    low, high = [await codes(voice="anna", ref_audio=uri(clip)) for clip in (LOW, HIGH)]
    assert len(low) == len(high) and low != high
    await service.voices.add("anna", audio_sample=LOW)
    await service.voices.add("twin", audio_sample=LOW)
    kept = await resolve_for(service, voice="anna")
    assert await codes(voice="anna") == await codes(voice="twin") == low
    await service.voices.add("anna", audio_sample=HIGH, replace=True)
    assert await codes(voice="anna") == high
    assert kept.script.clip.codes.tobytes() == low
    assert len(service.engine.sent(Encode)) == 2


async def test_requests_in_one_voice_share_the_work_at_once_and_later(monkeypatch):
    service, loads, lookups, load = scripted(model=BASE), [], [], clips.load
    monkeypatch.setattr(clips, "load", lambda *args: loads.append(1) or load(*args))
    service.clips.on_lookup = lookups.append
    args = (LOW, "digest", 0.0, "ref_audio", lambda _: None)
    await asyncio.gather(
        *(service.clips.encode(service.engine.checkpoints[0], *args) for _ in range(8))
    )
    await service.clips.encode(service.engine.checkpoints[0], *args)
    assert (len(loads), len(service.engine.sent(Encode))) == (1, 1)
    assert sorted(lookups) == ["hit"] * 8 + ["miss"]


async def test_an_encoding_is_cancelled_only_when_its_last_request_leaves():
    service = scripted(model=BASE)
    engine = service.engine
    engine.encodes_at_once = False
    args = (LOW, "digest", 0.0, "ref_audio", lambda _: None)
    first, second = (
        asyncio.create_task(service.clips.encode(service.engine.checkpoints[0], *args))
        for _ in range(2)
    )
    while not engine.sent(Encode):  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    for leaving, cancels in [(first, 0), (second, 1)]:
        leaving.cancel()
        await settle()
        assert len(engine.sent(Cancel)) == cancels
    engine.encodes_at_once = True
    assert await service.clips.encode(service.engine.checkpoints[0], *args) and not engine.busy


async def test_the_cache_forgets_the_clip_least_lately_used():
    engine = scripted(model=BASE).engine
    cache, (checkpoint,) = ClipCache(engine, capacity=2), engine.checkpoints
    for digest in "abac":
        await cache.encode(checkpoint, LOW, digest, 0.0, "ref_audio", lambda _: None)
    assert [cache.find(checkpoint, digest, 0.0) is not None for digest in "abc"] == [
        True,
        False,
        True,
    ]


async def test_the_voice_generator_is_given_the_words_in_brackets_unless_the_request_is_raw():
    tokenizer = Tokenizer.from_file(str(MOSS_DESIGN / "tokenizer.json"))
    service = scripted(model=MOSS_DESIGN)
    for raw in (False, True):
        await hear(service, "Do [not] go {now}", instructions="A [calm] man", raw=raw)
    kept, raw = (tokenizer.decode(job.prompt.rows[:, 0].tolist()) for job in service.engine.jobs)
    assert "A (calm) man" in kept and "Do (not) go (now)" in kept
    assert "A  man" in raw and "Do  go\n" in raw
