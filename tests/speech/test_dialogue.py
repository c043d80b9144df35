import numpy as np
import pytest

from motet.errors import RequestError
from motet.speech.preview import preview
from motet.speech.request import SpeechRequest
from tests.speech.scripted import HIGGS, Heard, scripted, seconds, tone


async def resolve(service, turns, **fields):
    return await service.resolve(SpeechRequest.parse({"turns": turns, **fields}))


async def test_each_voice_keeps_the_speaker_that_was_invented_for_it():
    service = scripted(tone(1.2), model=HIGGS)
    turns = [{"voice": voice, "input": "Hi."} for voice in ("alloy", "echo", "alloy", "echo")]
    heard = Heard(service.speak(await resolve(service, turns), ""))
    await heard.task
    assert seconds(heard.pcm) == pytest.approx(4 * 1.2 + 3 * 0.3)
    rows = [job.prompt.rows for job in service.engine.jobs]
    assert np.array_equal(rows[0], rows[1])
    assert [np.bincount(each[:, 1].clip(0))[1:].argmax() + 1 for each in rows[2:]] == [1, 2]


async def test_markup_and_tags_stay_within_their_turn():
    service = scripted(model=HIGGS)
    turns = [{"input": "<|emotion:awe|>One.\n```\n", "pause_after": 1}, {"input": "**Two.**"}]
    shown = (await preview(await resolve(service, turns), "")).segments
    assert [(s.text, s.turn, s.start, s.pause_after) for s in shown] == [
        ("<|emotion:awe|>One.", 0, 0, 1),
        ("Two.", 1, 0, 0),
    ]


async def test_an_error_names_its_turn():
    service = scripted()
    with pytest.raises(RequestError, match=r"turns\[1\]") as refusal:
        await resolve(service, [{"input": "One."}, {"input": "Two.", "voice": "nobody"}])
    assert refusal.value.code == "voice_not_found"


async def test_the_turns_share_one_limit_on_pauses():
    resolved = await resolve(scripted(), [{"input": "a [pause 10s]", "pause_after": 10}] * 100)
    with pytest.raises(RequestError, match="30 minutes"):
        await preview(resolved, "")
