"""A stored voice's settings stand in for the fields that a request leaves out."""

import pytest

from motet.server.openai.realtime_schema import Settings as RealtimeSettings
from motet.speech.request import SpeechRequest
from tests.speech.scripted import CUSTOM, SMALL, resolve_for, scripted

SETTINGS = {
    "language": "en",
    "instructions": "Softly.",
    "speed": 1.5,
    "volume": 2.0,
    "pronunciations": {"nginx": "engine x", "sql": "sequel"},
}


@pytest.fixture
async def service(tmp_path):
    service = scripted(model=CUSTOM, folder=tmp_path)
    await service.voices.add("anna", preset="ryan", settings=SETTINGS)
    return service


def summary(resolved):
    script, spec, lexicons = (
        resolved.script,
        resolved.options.audio_spec,
        resolved.text_rules.lexicons,
    )
    words = [next(filter(None, (each.find(w) for each in lexicons))) for w in ("nginx", "sql")]
    return script.language, script.instructions, spec.speed, spec.volume, words


async def test_they_apply_unless_the_request_gives_its_own(service):
    named = await resolve_for(service, voice="anna")
    assert summary(named) == ("english", "Softly.", 1.5, 2, ["engine x", "sequel"])
    own = {"language": "auto", "instructions": "Loudly.", "speed": 1, "volume": 1}
    overridden = await resolve_for(service, voice="anna", pronunciations={"sql": "S Q L"}, **own)
    assert summary(overridden) == (None, "Loudly.", 1, 1, ["engine x", "S Q L"])


async def test_a_realtime_session_that_sets_no_speed_gets_the_voice_s(service):
    assert (await service.resolve(RealtimeSettings(voice="anna").options())).options.speed == 1.5


async def test_one_that_another_model_cannot_honour_is_named_as_ignored(service, tmp_path):
    resolved = await resolve_for(scripted(model=SMALL, folder=tmp_path), voice="anna")
    assert (resolved.script.instructions, resolved.ignored) == (None, ("voice.instructions",))


async def test_one_speaker_s_speed_does_not_reach_the_others_in_a_dialogue(service):
    turns = [{"voice": "anna", "input": "Hi."}, {"voice": "ryan", "input": "Hello."}]
    resolved = await service.resolve(SpeechRequest.parse({"turns": turns}))
    assert (resolved.options.speed, resolved.ignored) == (1, ("voice.speed", "voice.volume"))
    assert [turn.resolved.script.instructions for turn in resolved.turns] == ["Softly.", None]
