"""The text stage as clients meet it."""

import numpy as np
import pytest

from motet.engine.messages import Submit
from motet.speech.service import SpeechService
from motet.text.pronunciations import Lexicon
from motet.voices.store import VoiceStore
from tests.server.sockets.talking import stream, types
from tests.server.wire import error_of
from tests.speech.scripted import BASE, HIGGS, prompter, tone, wav
from tests.speech.test_resolved import uri

PREVIEW = "/v1/audio/speech/preview"


async def test_a_preview_shows_the_segments_and_runs_no_model(puppet):
    puppet.service.speech = SpeechService(puppet, VoiceStore(None), Lexicon({"a": "x", "b": "y"}))
    text = "# A\n\nB 🎉[pause 1s] [pause 2s] **End.**"
    reply = await puppet.http.post(PREVIEW, json={"input": text, "pronunciations": {"b": "z"}})
    assert reply.json() == {
        "segments": [
            {"text": "x. z", "start": 0, "end": 8, "pause_after": 3},
            {"text": "End.", "start": 30, "end": 38, "pause_after": 0},
        ]
    }
    assert not puppet.running
    refused = await puppet.http.post(PREVIEW, json={"input": "Hi.", "voice": "nobody"})
    assert refused.json()["error"]["code"] == "voice_not_found"


@pytest.mark.parametrize(
    ("escaped", "spoken"),
    [
        (r"\ud83c", "a b"),
        (r"\uDF19\ud83c", "a b"),
        (r"\ud840\udc00", "a 𠀀b"),
        (r"\\ud83c", r"a \ud83cb"),
    ],
)
async def test_half_a_character_is_dropped_and_a_whole_one_is_kept(puppet, escaped, spoken):
    reply = await puppet.http.post(PREVIEW, content=f'{{"input": "a {escaped}b"}}')
    assert reply.json()["segments"][0]["text"] == spoken


async def test_a_preview_encodes_no_clip(puppet):
    puppet.prompter = prompter(BASE)
    reply = await puppet.http.post(PREVIEW, json={"input": "Hi.", "ref_audio": uri(wav(tone(2)))})
    assert [segment["text"] for segment in reply.json()["segments"]] == ["Hi."]


async def test_opening_reasoning_does_not_count_towards_a_sockets_limit(puppet):
    async with stream(puppet) as client:
        await client.send("input.text", text="<think>" + "Hm. " * 6000)
        await client.send("input.text", text="Hm. " * 6000 + "</think>**Yes.** ")
        await puppet.speak()
        assert (await client.until("audio.start"))[-1]["sentence_text"] == "Yes."


async def test_token_mode_says_that_it_ignores_the_transcript(puppet):
    puppet.prompter = prompter(BASE)

    async def encode(*_):
        return puppet.prompter.blank_clip(48_000)

    puppet.service.speech.clips.encode = encode
    clone = {"ref_audio": uri(wav(tone(2))), "ref_text": "Hello."}
    for granularity, ignored in [("token", ["ref_text"]), ("sentence", [])]:
        async with stream(puppet, split_granularity=granularity, **clone) as client:
            assert client.configured["ignored_fields"] == ignored


async def test_an_invented_speaker_lasts_for_the_socket_and_is_a_second_long(puppet):
    puppet.prompter = prompter(HIGGS)
    lengths = []
    async with stream(puppet) as client:
        for frames, speed in [(8, 1), (25, 1), (50, 1), (8, 2)]:
            await client.send("session.config", speed=speed)
            await client.send("input.text", text="Sure!")
            await client.send("input.done")
            submit = await puppet.command(Submit)
            lengths.append(len(submit.job.prompt.rows))
            puppet.sound(submit.id)
            puppet.finish(submit.id, codes=puppet.prompter.blank_clip(48_000).codes[:frames])
            await client.until("session.done")
    assert lengths[0] == lengths[1] < lengths[2] - 25 and lengths[2] == lengths[3]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_dialogue_equals_its_turns_spoken_apart(tiny_server, streamed):
    server = tiny_server
    first, second = [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"]][
        :2
    ]
    turns = [
        {"voice": first, "input": "Hello.", "pause_after": 1},
        {"voice": second, "input": "Hi there."},
        {"voice": first, "input": "Bye."},
    ]

    def speak(**fields):
        fields |= {"seed": 3, "response_format": "pcm", "frames_per_character": 1}
        reply = server.http.post("/v1/audio/speech", json=fields | {"stream": streamed})
        return np.frombuffer(reply.raise_for_status().content, np.int16).astype(int)

    one, two, three = (speak(voice=turn["voice"], input=turn["input"]) for turn in turns)
    expected = np.concatenate([one, np.zeros(24_000), two, np.zeros(7_200), three])
    assert np.abs(speak(turns=turns) - expected).max() <= 2  # A batch may round differently.
    shown = server.http.post(PREVIEW, json={"turns": turns}).json()["segments"]
    assert [(s["voice"], s["pause_after"]) for s in shown] == [
        (first, 1),
        (second, 0.3),
        (first, 0),
    ]


@pytest.mark.parametrize("path", ["/v1/audio/speech", PREVIEW])
@pytest.mark.parametrize(
    "fields", [{"input": "<think>Hm. Yes."}, {"turns": [{"input": "<think>"}]}]
)
async def test_reasoning_that_is_never_closed_is_an_error(puppet, path, fields):
    response = await puppet.http.post(path, json=fields)
    assert error_of(response) == (400, "invalid_value", "input")
    assert "has no </think>" in response.text


async def test_on_a_socket_unclosed_reasoning_fails_only_when_its_utterance_ends(puppet):
    async with stream(puppet) as client:
        await client.send("input.text", text="<think>Hm.")
        await client.send("input.commit")
        assert types(await client.until("input.committed")) == ["input.committed"]
        await client.send("input.done")
        error, _ = await client.until("session.done")
        assert "has no </think>" in error["message"]
        await client.say("Yes.")
        await puppet.speak()
        assert (await client.until("audio.start"))[-1]["sentence_text"] == "Yes."
