"""The stream socket's protocol, message by message."""

import json
import random

import pytest

from motet.engine.messages import Cancel, Encode, Encoded, Feed, Submit
from motet.server.stream import session as protocol
from tests.server.sockets.talking import STREAM, audio, bare, of_type, stream, types

SENTENCE = ["audio.start", "binary", "audio.done"]


async def test_sentences_commits_and_utterances_are_counted(puppet):
    async with stream(puppet, voice="Ada", colour="red") as client:
        id = client.configured["session_id"]
        assert client.configured == {
            "type": "session.configured",
            "session_id": id,
            "response_format": "pcm",
            "sample_rate": 24000,
            "channels": 1,
            "stream_audio": True,
            "split_granularity": "sentence",
            "ignored_fields": ["colour"],
        }
        await client.send("input.text", text="It costs 3.")
        await client.send("input.text", text="50 today. Shall I")
        pcm = await puppet.speak()
        place = {"utterance_index": 0, "sentence_index": 0}
        start = {"sentence_text": "It costs 3.50 today.", "format": "pcm", "sample_rate": 24000}
        done = {"total_bytes": len(pcm), "error": False, "finish_reason": "stop"}
        assert await client.until("audio.done") == [
            {"type": "audio.start", **place, **start},
            {"type": "binary", "data": pcm},
            {"type": "audio.done", **place, **done},
        ]
        assert not puppet.running

        await client.send("input.commit")
        await client.send("input.commit")
        await client.send("input.done")
        await client.say("Again.")
        await puppet.speak("length")
        events = await client.until("session.done")
        assert types(events) == [*SENTENCE, "input.committed", "input.committed", "session.done"]
        assert (events[0]["sentence_text"], events[2]["finish_reason"]) == ("Shall I", "length")
        counts = {"session_id": id, "utterance_index": 0, "total_sentences": 2}
        assert events[3:] == [
            {"type": "input.committed", **counts, "segment_index": 0, "segment_sentences": 2},
            {"type": "input.committed", **counts, "segment_index": 1, "segment_sentences": 0},
            {"type": "session.done", **counts},
        ]

        await puppet.speak()
        first = (await client.until("session.done"))[0]
        assert (first["utterance_index"], first["sentence_index"]) == (1, 0)
    assert puppet.metric("requests_total", transport="ws", outcome="length") == 1
    assert puppet.metric("requests_total", transport="ws", outcome="stop") == 1
    assert puppet.metric("first_audio_seconds_count", transport="ws") == 2
    assert puppet.metric("audio_seconds_total") == pytest.approx(3 * 0.08)
    assert puppet.metric("input_characters_total") == len("It costs 3.50 today. Shall IAgain.")


@pytest.mark.parametrize("text", ["", " … 🙂"])
async def test_an_utterance_with_nothing_to_say_is_still_done(puppet, text):
    async with stream(puppet) as client:
        await client.say(text)
        done = await client.next()
        assert (done["type"], done["total_sentences"]) == ("session.done", 0)


async def test_the_next_sentence_is_made_while_this_one_is_sent_and_never_mixed_in(puppet):
    async with stream(puppet) as client:
        await client.say("This is first. This is second.")
        first = await puppet.submitted()
        early = puppet.sound(first)
        second = await puppet.submitted()
        later = puppet.sound(second)
        puppet.finish(second)
        assert types(await client.pending()) == ["audio.start", "binary"]
        puppet.sound(first)
        puppet.finish(first)
        events = await client.until("session.done")
        assert types(events) == ["binary", "audio.done", *SENTENCE, "session.done"]
        assert audio(events) == early + later


async def test_a_cancel_needs_no_engine_step_and_nothing_cancelled_follows(puppet):
    async with stream(puppet) as client:
        await client.say("Here is a long answer.")
        await client.send("input.text", text="This one waits. And this")
        await client.send("input.commit")
        id = await puppet.submitted()
        pcm = puppet.sound(id)
        await client.until("binary")
        await client.send("input.cancel")
        done, cancelled = await client.until("audio.cancelled")
        assert (done["finish_reason"], done["total_bytes"]) == ("cancelled", len(pcm))
        assert cancelled == {"type": "audio.cancelled", "next_utterance_index": 2}
        assert await puppet.command(Cancel) == Cancel(id)
        puppet.sound(id)  # the step that was under way

        await client.say("Yes?")
        pcm = await puppet.speak()
        events = await client.until("session.done")
        assert types(events) == [*SENTENCE, "session.done"]
        assert (events[0]["sentence_text"], events[0]["utterance_index"]) == ("Yes?", 2)
        assert audio(events) == pcm
    assert puppet.metric("requests_total", transport="ws", outcome="cancelled") == 2


@pytest.mark.parametrize("text", ["", "Buffered", "Queued in the engine. "])
async def test_a_cancel_before_any_audio_gets_only_its_answer(puppet, text):
    async with stream(puppet) as client:
        await client.send("input.text", text=text)
        await client.pending()
        await client.send("input.cancel")
        answer = {"type": "audio.cancelled", "next_utterance_index": int(bool(text))}
        assert await client.pending() == [answer]
        assert not puppet.running


async def test_token_mode_feeds_whole_words_into_one_generation(puppet):
    async with stream(puppet, split_granularity="token") as client:
        for piece in ["Hel", "lo the", "re. How a", "re you?"]:
            await client.send("input.text", text=piece)
        await client.send("input.done")
        submit = await puppet.command(Submit)
        assert submit.job.prompt.live
        fed = [await puppet.command(Feed)]
        while not fed[-1].final:
            fed.append(await puppet.command(Feed))
        rest = puppet.prompter.more(" there. How are you?", True)
        assert sum((feed.ids for feed in fed), ()) == rest
        puppet.sound(submit.id)
        puppet.finish(submit.id)
        events = await client.until("session.done")
        assert types(events) == [*SENTENCE, "session.done"]
        assert events[0]["sentence_text"] == ""


@pytest.mark.parametrize("heard", [False, True])
async def test_a_failure_drops_the_rest_of_its_utterance_only(puppet, heard):
    async with stream(puppet) as client:
        await client.send("input.text", text="One")
        await client.send("input.commit")
        id = await puppet.submitted()
        if heard:
            puppet.sound(id)
            await client.until("binary")
        puppet.fail(id)
        error, *closing, _ = await client.until("input.committed")
        assert error == {
            "type": "error",
            "message": "It broke.",
            "error_type": "server_error",
            "code": "generation_failed",
            "param": None,
            "utterance_index": 0,
        }
        assert [(e["error"], e["finish_reason"]) for e in closing] == [(True, "error")] * heard

        await client.send("input.commit")
        await client.say("Dropped. ")
        assert types(await client.until("session.done")) == ["input.committed", "session.done"]
        await client.say("Spoken.")
        await puppet.speak()
        assert (await client.next())["sentence_text"] == "Spoken."
    assert puppet.metric("requests_total", transport="ws", outcome="error") == 1


BAD_MESSAGES = [
    ("{", "invalid_json", None),
    ("[]", "invalid_json", None),
    ("[" * 1000, "invalid_json", None),
    (b"\x00", "invalid_json", None),
    ({}, "unknown_event", "type"),
    ({"type": ["input.done"]}, "unknown_event", "type"),
    ({"type": "input.audio"}, "unknown_event", "type"),
    ({"type": "input.text"}, "missing_parameter", "text"),
    ({"type": "input.text", "text": 7}, "invalid_value", "text"),
    ({"type": "input.text", "text": "a" * 19_999}, "input_too_long", "text"),
    ({"type": "session.config"}, "invalid_state", None),
]


async def test_a_bad_message_gets_an_error_and_changes_nothing(puppet):
    async with stream(puppet) as client:
        await client.send("input.text", text="Still")
        for bad, code, param in BAD_MESSAGES:
            await client.socket.send(json.dumps(bad) if isinstance(bad, dict) else bad)
            error = await client.next()
            assert (error["type"], error["code"], error["param"]) == ("error", code, param)
        await client.say(" here.")
        await puppet.speak()
        assert (await client.next())["sentence_text"] == "Still here."


BAD_CONFIGS = [
    ({"voice": "bob"}, "voice_not_found", "voice"),
    ({"speed": float("nan")}, "invalid_value", "speed"),
    ({"instructions": "Whisper."}, "unsupported_parameter", "instructions"),
    ({"stream_audio": "yes"}, "invalid_value", "stream_audio"),
    ({"split_granularity": "word"}, "invalid_value", "split_granularity"),
    ({"split_granularity": "sentence", "raw": True}, "invalid_value", "split_granularity"),
    ({"session": []}, "invalid_value", "session"),
    ({"speed": 1, "session": {"speed": 2}}, "invalid_value", "speed"),
]


async def test_a_later_config_replaces_the_whole_one_unless_it_is_bad(puppet):
    async with stream(puppet, session={"response_format": "wav"}) as client:
        for config, code, param in BAD_CONFIGS:
            await client.send("session.config", **config)
            error = await client.next()
            assert (error["code"], error["param"]) == (code, param)
        await client.say("One.")
        await client.send("session.config", speed=1)
        await client.until("session.configured")
        await client.say("Two.")
        for format in ["wav", "pcm"]:
            await puppet.speak()
            assert (await client.until("session.done"))[0]["format"] == format


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (None, "invalid_state"),
        ('{"type": "input.text", "text": "Hi."}', "invalid_state"),
        ('{"type": "session.config", "voice": "bob"}', "voice_not_found"),
    ],
)
async def test_without_a_good_first_config_it_closes_with_1008(puppet, monkeypatch, first, code):
    if not first:
        monkeypatch.setattr(protocol, "CONFIG_SECONDS", 0.01)
    async with bare(puppet, STREAM) as client:
        if first:
            await client.socket.send(first)
        assert (await client.next())["code"] == code
        assert await client.close_code() == 1008


async def test_close_finishes_ended_utterances_and_drops_the_open_one(puppet):
    async with stream(puppet) as client:
        await client.say("Kept.")
        await client.send("input.text", text="Dropped. ")
        await client.send("session.close")
        await client.send("input.text", text="Too late. ")
        assert (await client.next())["code"] == "invalid_state"
        await puppet.speak()
        assert types(await client.until("session.done")) == [*SENTENCE, "session.done"]
        assert await client.close_code() == 1000


async def test_what_a_socket_holds_is_bounded(puppet):
    async with stream(puppet) as client:
        for _ in range(255):
            await client.say("word " * 15)
        await client.send("input.text", text="a" * 900)
        await client.send("input.text", text="a" * 800)
        for _ in range(1025):
            await client.send("input.commit")
        await client.send("input.done")
        await client.send("input.text", text="a")
        errors = [(e["code"], e["utterance_index"]) for e in await client.pending()]
        assert errors == [("input_too_long", None), ("overloaded", 255), ("overloaded", None)]
        assert len(puppet.running) == 1


@pytest.mark.parametrize("seed", range(6))
async def test_any_order_of_messages_and_steps_keeps_the_protocol(puppet, seed):
    rng = random.Random(seed)
    config = {
        "split_granularity": ["sentence", "token", "none"][seed % 3],
        "speed": rng.choice([1, 1.5]),  # 1.5 puts a thread between the engine and the socket
        "stream_audio": seed < 4,
    }
    events, cancels = [], 0
    async with stream(puppet, **config) as client:
        for _ in range(400):
            move = rng.choices(["text", "commit", "done", "cancel", "step"], [8, 1, 2, 1, 16])[0]
            if move != "step":
                await client.send(f"input.{move}", text=rng.choice(["One. ", "two ", "three"]))
                cancels += move == "cancel"
            elif puppet.running:
                step = rng.choices([puppet.sound, puppet.finish, puppet.fail], [12, 5, 1])[0]
                step(rng.choice(puppet.running))
            if rng.random() < 0.5:
                events += await client.pending()
        await client.send("input.cancel")
        events += await client.pending()
        assert not puppet.running

    assert audio(events) and len(of_type(events, "audio.cancelled")) == cancels + 1
    current, sent = 0, None  # `sent` counts the bytes of the open sentence
    for event in events:
        assert event.get("utterance_index", current) == current
        match event["type"]:
            case "binary":
                sent += len(event["data"])
            case "audio.done":
                assert event["total_bytes"] == sent
                sent = None
            case "error":
                assert event["code"] == "generation_failed"
            case other:
                assert sent is None
                sent = 0 if other == "audio.start" else None
                current = event.get("next_utterance_index", current + (other == "session.done"))


async def test_a_cancel_does_not_wait_for_a_clip_and_drops_only_the_text_before_it(puppet, cloning):
    async with stream(puppet) as client:
        await client.say("Heard.")
        await puppet.submitted()
        await client.send("session.config", ref_audio=cloning)
        encode = await puppet.command(Encode)
        await client.say("Dropped.")
        await client.send("input.cancel")
        await client.say("Kept.")
        assert await client.next() == {"type": "audio.cancelled", "next_utterance_index": 1}
        assert not puppet.running
        puppet._route(Encoded(encode.id, puppet.prompter.blank_clip(48_000)))
        await puppet.speak()
        events = await client.until("session.done")
        assert types(events) == ["session.configured", *SENTENCE, "session.done"]
        assert (events[1]["sentence_text"], events[1]["utterance_index"]) == ("Kept.", 1)


async def test_an_unknown_field_of_a_text_is_named_once(puppet):
    async with stream(puppet) as client:
        for _ in range(2):
            await client.send("input.text", text="One ", voice="ada")
        assert await client.pending() == [{"type": "input.ignored", "ignored_fields": ["voice"]}]
