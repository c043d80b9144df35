"""Which of several checkpoints gets a request, and what is said when none can."""

from base64 import b64encode

import pytest

from motet.engine.messages import Encode
from motet.errors import RequestError
from motet.speech.request import SpeechRequest
from tests.speech.scripted import (
    BASE,
    CUSTOM,
    DESIGN,
    HIGGS,
    MOSS,
    SMALL,
    Heard,
    hear,
    resolve_for,
    scripted,
    tone,
    wav,
)

CLIP = wav(tone(2))
INLINE = b64encode(CLIP).decode()
QWEN = "Qwen/Qwen3-TTS-12Hz-1.7B-"


def serving(first, *more, folder=None):
    return scripted(tone(2), model=first, more=more, folder=folder)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, SMALL),
        ({"model": "tts-1", "voice": "alloy"}, SMALL),
        ({"voice": "alloy", "instructions": "Calm."}, CUSTOM),
        ({"instructions": "An old man."}, DESIGN),
        ({"ref_audio": INLINE}, BASE),
        ({"voice": "anna"}, BASE),
        ({"voice": "anna", "model": "TINY-TIED"}, HIGGS),
        ({"model": "custom-1b7"}, CUSTOM),
        ({"model": f"{QWEN}VoiceDesign"}, DESIGN),
        ({"model": "qwen-1.7b-design"}, DESIGN),
        ({"task_type": "VoiceDesign"}, DESIGN),
        ({"model": "design-1b7", "language": "english", "non_streaming_mode": False}, DESIGN),
    ],
)
async def test_the_model_chooses_a_checkpoint_and_otherwise_the_voice_does(
    fields, expected, tmp_path
):
    service = serving(BASE, SMALL, CUSTOM, DESIGN, HIGGS, folder=tmp_path)
    await service.voices.add("anna", audio_sample=CLIP)
    await hear(service, **fields)
    assert service.engine.checkpoints[service.engine.jobs[0].checkpoint].name == expected.name


@pytest.mark.parametrize(
    ("loaded", "fields", "param", "named"),
    [
        ([CUSTOM], {"ref_audio": INLINE}, "ref_audio", "qwen-1.7b-base"),
        ([CUSTOM], {"voice": "anna"}, "voice", "qwen-1.7b-base"),
        ([CUSTOM], {"model": f"{QWEN}Base"}, "model", "qwen-1.7b-base"),
        ([CUSTOM], {"model": "/m/Qwen3-TTS-12Hz-1.7B-VoiceDesign/"}, "model", "qwen-1.7b-design"),
        ([CUSTOM], {"task_type": "Base"}, "task_type", "qwen-1.7b-base"),
        ([BASE], {}, "voice", "qwen-1.7b"),
        ([BASE], {"voice": "Vivian"}, "voice", "qwen-1.7b"),
        ([BASE, CUSTOM], {"duration_tokens": 9}, "duration_tokens", "moss"),
        ([CUSTOM, BASE], {"model": "custom-1b7", "voice": "anna"}, "voice", "base-0b6"),
        ([CUSTOM, BASE], {"model": "custom-1b7", "ref_audio": INLINE}, "ref_audio", "base-0b6"),
    ],
)
async def test_a_request_that_cannot_be_served_names_a_checkpoint_that_could(
    loaded, fields, param, named, tmp_path
):
    await serving(BASE, folder=tmp_path).voices.add("anna", audio_sample=CLIP)
    with pytest.raises(RequestError, match=f"'{named}'") as refusal:
        await resolve_for(serving(*loaded, folder=tmp_path), **fields)
    assert refusal.value.param == param


async def test_a_field_that_the_voices_checkpoint_lacks_is_named_and_not_the_voice(tmp_path):
    service = serving(CUSTOM, BASE, folder=tmp_path)
    await service.voices.add("alloy", audio_sample=CLIP)
    with pytest.raises(RequestError) as refusal:  # it must not fall back on the default preset
        await resolve_for(service, voice="alloy", instructions="Calm.")
    assert refusal.value.param == "instructions"


async def test_each_checkpoint_encodes_a_clip_for_itself():
    service = serving(BASE, HIGGS)
    for model in ("base-0b6", "tiny-tied", "base-0b6"):
        await resolve_for(service, model=model, ref_audio=INLINE)
    assert [command.checkpoint for command in service.engine.sent(Encode)] == [0, 1]


async def test_a_speaker_that_one_checkpoint_invented_is_not_given_to_another():
    service = serving(HIGGS, MOSS)
    first = (await hear(service)).utterance.resolved
    second = await resolve_for(service, model=MOSS.name)
    assert not first.needs_anchor
    assert first.speaker.anchor(second._speaker_key) is None


async def test_a_dialogue_moves_between_checkpoints_and_books_time_on_both(tmp_path):
    service = serving(CUSTOM, BASE, folder=tmp_path)
    await service.voices.add("anna", audio_sample=CLIP)
    asked = SpeechRequest.parse({"turns": [{"input": "Hi."}, {"input": "Yes.", "voice": "anna"}]})
    await Heard(service.speak(await service.resolve(asked), asked.text)).task
    jobs = service.engine.jobs
    assert [(job.checkpoint, job.other_checkpoints) for job in jobs] == [(0, (1,)), (1, (0,))]


async def test_a_description_is_spoken_once_and_kept_as_a_clip(tmp_path):
    service = serving(BASE, DESIGN, folder=tmp_path)
    voice = await service.voices.add("ben", prompt="An old man.", settings={"language": "de"})
    assert (voice.type, voice.prompt, voice.designed_from) == ("audio_sample", None, "An old man.")
    assert voice.ref_text.startswith("Guten Morgen.")
    assert voice.duration == pytest.approx(2, abs=0.1)

    again = await service.voices.add("ben", prompt="An old man.", settings={"language": "de"})
    assert again.clip_sha256 == voice.clip_sha256
    with pytest.raises(RequestError) as refusal:
        await service.voices.add("ben", prompt="A young man.")
    assert refusal.value.code == "voice_exists"

    script = (await hear(service, voice="ben")).utterance.resolved.script
    assert (script.ref_text, script.instructions) == (voice.ref_text, None)
    assert [job.checkpoint for job in service.engine.jobs] == [1, 0]


async def test_without_a_checkpoint_that_clones_a_description_stays_one(tmp_path):
    alone = serving(DESIGN, folder=tmp_path)
    both = serving(BASE, DESIGN, folder=tmp_path)
    for service in (alone, both):  # storing it again changes nothing
        assert (await service.voices.add("ben", prompt="An old man.")).type == "prompt"
        assert not service.engine.jobs


async def test_a_stored_default_voice_speaks_or_is_refused_and_is_never_replaced(tmp_path):
    service = serving(CUSTOM, BASE, folder=tmp_path)
    await service.voices.add("default", audio_sample=CLIP)
    assert (await resolve_for(service, voice="alloy")).voice == "default"
    for fields, param in [
        ({"voice": "alloy", "instructions": "Calm."}, "instructions"),
        ({"model": CUSTOM.name}, "voice"),
    ]:
        with pytest.raises(RequestError) as refusal:
            await resolve_for(service, **fields)
        assert refusal.value.param == param
    described = await resolve_for(serving(DESIGN, folder=tmp_path), instructions="An old man.")
    assert described.script.instructions == "An old man."
