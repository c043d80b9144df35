"""The Realtime socket's protocol, event by event."""

import dataclasses
import json
import time

import pytest

from motet.engine.messages import Cancel, Encode, Encoded, Retime, Submit
from motet.server.openai.realtime_schema import Settings
from tests.server.sockets.talking import audio, message, of_type, realtime, types

OPENING = [
    "response.output_item.added",
    "response.content_part.added",
    "response.output_audio_transcript.delta",
]
DELTA = "response.output_audio.delta"
CLOSING = [
    "response.output_audio.done",
    "response.output_audio_transcript.done",
    "response.content_part.done",
    "response.output_item.done",
    "response.done",
]


def output(**fields):
    return {"audio": {"output": fields}}


async def spoken(puppet, client):
    await puppet.speak()
    (part,) = (await client.until("response.done"))[-1]["response"]["output"][0]["content"]
    return part["transcript"]


async def test_a_response_has_every_event_in_order(puppet):
    async with realtime(puppet) as client:
        await client.respond("Hello.", conversation="none", metadata={"context_id": "c1"})
        created = await client.next()  # before the engine has done anything
        pcm = await puppet.speak()
        events = [created, *await client.until("response.done")]
    assert types(events) == ["response.created", *OPENING, DELTA, *CLOSING]
    assert len({event["event_id"] for event in events}) == len(events)
    assert audio(events) == pcm
    first, last = created["response"], events[-1]["response"]
    assert (first["status"], first["metadata"]) == ("in_progress", {"context_id": "c1"})
    assert (last["id"], last["metadata"]) == (first["id"], first["metadata"])
    assert (last["status"], last["status_details"]) == ("completed", None)
    (item,) = last["output"]
    assert item["content"] == [{"type": "output_audio", "transcript": "Hello."}]
    for event in events[1:-1]:
        assert event["response_id"] == first["id"]
        assert (event.get("item_id") or event["item"]["id"]) == item["id"]
    usage = last["usage"]
    assert (usage["output_tokens"], usage["total_tokens"]) == (5, usage["input_tokens"] + 5)
    assert puppet.metric("requests_total", transport="realtime", outcome="stop") == 1


async def test_updates_merge_and_a_response_overrides_them_only_for_itself(puppet):
    async with realtime(puppet) as client:
        assert client.created["type"] == "session.created"
        assert client.created["session"]["audio"]["output"] == {
            "format": {"type": "audio/pcm", "rate": 24000},
            "voice": "default",
            "speed": 1.0,
        }
        first = {"motet": {"seed": 1, "top_k": 3, "colour": "red"}, "max_output_tokens": 9}
        second = {"motet": {"top_k": None}, "tools": [], **output(format={"type": "audio/pcmu"})}
        await client.send("session.update", session=first | output(voice="marin"))
        await client.send("session.update", session=second)
        session = (await client.pending())[1]["session"]
        assert (session["motet"], session["audio"]["output"]["voice"]) == ({"seed": 1}, "marin")

        override = {"motet": {"seed": 2}, "max_output_tokens": "inf"}
        override |= output(format={"type": "audio/pcm"})
        for fields, expected in [(override, (2, 2048, 3840)), ({}, (1, 9, 640))]:
            await client.respond("Hello.", **fields)
            submit = await puppet.command(Submit)
            puppet.sound(submit.id)
            puppet.finish(submit.id)
            size = len(audio(await client.until("response.done")))
            assert (submit.job.sampling.seed, submit.job.max_steps, size) == expected


async def test_held_items_are_spoken_once_by_a_response_without_input(puppet):
    async with realtime(puppet) as client:
        await client.send("conversation.item.create", item={"id": "mine", **message("One.")})
        await client.send("conversation.item.create", item=message("Two.", "Three."))
        events = await client.pending()
        assert types(events) == ["conversation.item.added", "conversation.item.done"] * 2
        assert events[0]["item"]["id"] == "mine"
        aside = [message("Be brief.", role="system"), message("Aside.")]
        await client.send("response.create", response={"input": aside})
        assert await spoken(puppet, client) == "Aside."
        await client.send("response.create", response=output(voice="bob"))
        await client.send("response.create")
        assert await spoken(puppet, client) == "One.\nTwo.\nThree."
        await client.send("response.create")
        assert (await client.next())["error"]["code"] == "missing_parameter"


async def test_two_responses_are_made_at_a_time_and_the_others_start_in_order(puppet):
    async with realtime(puppet) as client:
        for seed in range(4):
            await client.respond("Hello.", motet={"seed": seed})
        assert types(await client.pending()) == ["response.created"] * 4
        assert len(puppet.running) == 2
        for seed in range(4):
            submit = await puppet.command(Submit)
            assert submit.job.sampling.seed == seed
            puppet.sound(submit.id)
            puppet.finish(submit.id)
            await client.until("response.done")


async def test_a_cancel_needs_no_engine_step_and_nothing_of_its_response_follows(puppet):
    async with realtime(puppet) as client:
        for text in ["Heard.", "Queued.", "Waiting.", "Waiting too."]:
            await client.respond(text)
        ids = [event["response"]["id"] for event in await client.pending()]
        heard = await puppet.submitted()
        puppet.sound(heard)
        await client.until(DELTA)

        await client.send("response.cancel", response_id=ids[0])
        events = await client.until("response.done")
        assert types(events) == CLOSING
        done = events[-1]["response"]
        assert done["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
        assert (done["status"], done["output"][0]["status"]) == ("cancelled", "incomplete")
        assert await puppet.command(Cancel) == Cancel(heard)
        puppet.sound(heard)

        await client.send("response.cancel", response_id=ids[0])
        await client.send("response.cancel")
        await client.send("response.cancel")
        again, *rest, none_left = await client.pending()
        assert again["error"]["code"] == none_left["error"]["code"] == "response_cancel_not_active"
        assert types(rest) == ["response.done"] * 3
        assert [event["response"]["id"] for event in rest] == ids[1:]
        assert not puppet.running


async def test_each_outcome_has_its_status(puppet):
    async def outcome():
        events = await client.until("response.done")
        assert not of_type(events, "error")
        done = events[-1]["response"]
        return done["status"], done["status_details"], [item["status"] for item in done["output"]]

    def failed(code):
        error = {"type": "server_error", "code": code, "message": "It broke."}
        return {"type": "failed", "error": error}

    async with realtime(puppet) as client:
        await client.respond("Too long.")
        await puppet.speak("length")
        details = {"type": "incomplete", "reason": "max_output_tokens"}
        assert await outcome() == ("incomplete", details, ["incomplete"])

        await client.respond("Babble.")
        puppet.sound(await puppet.submitted(), seconds=40)  # also more than fits in one message
        assert await outcome() == ("completed", None, ["completed"])
        assert puppet.metric("requests_total", transport="realtime", outcome="guard") == 1

        await client.respond("Refused.")
        puppet.fail(await puppet.submitted(), "overloaded")
        assert await outcome() == ("failed", failed("overloaded"), [])

        await client.respond("Broken.")
        puppet.sound(id := await puppet.submitted())
        puppet.fail(id)
        assert await outcome() == ("failed", failed("generation_failed"), ["incomplete"])


async def test_nothing_to_say_is_a_short_silence(puppet):
    async with realtime(puppet) as client:
        await client.respond("…")
        assert audio(await client.until("response.done")) == bytes(4800)


def update(**session):
    return {"type": "session.update", "session": {"instructions": "Changed.", **session}}


def create(**response):
    return {"type": "response.create", "response": {"input": [message("Hi.")], **response}}


SOUND = {"type": "message", "role": "user", "content": [{"type": "input_audio", "audio": ""}]}
REFUSED = [
    ({"type": "input_audio_buffer.append"}, "unknown_event", "type"),
    ({"type": "session.update"}, "missing_parameter", "session"),
    (update(type="transcription"), "invalid_value", "session.type"),
    (update(output_modalities=["text"]), "invalid_value", "session.output_modalities"),
    (update(audio=3), "invalid_value", "session.audio"),
    (update(**output(voice="bob")), "voice_not_found", "session.audio.output.voice"),
    (update(**output(speed=9)), "invalid_value", "session.audio.output.speed"),
    (update(**output(format="pcm16")), "invalid_value", "session.audio.output.format"),
    (update(**output(format={"rate": 8000})), "invalid_value", "session.audio.output.format.rate"),
    (update(max_output_tokens="all"), "invalid_value", "session.max_output_tokens"),
    (update(motet={"top_p": 2}), "invalid_value", "session.motet.top_p"),
    (update(motet={"sample_rate": 8000}), "invalid_value", "session.motet.sample_rate"),
    (update(instructions="Delivery style: sad"), "unsupported_parameter", "session.instructions"),
    (create(motet={"instructions": "sad"}), "unsupported_parameter", "response.motet.instructions"),
    (create(input=[]), "missing_parameter", "response.input"),
    (create(input=[message(" ")]), "missing_parameter", "response.input"),
    (create(input=[SOUND]), "invalid_value", "response.input.0.content.0.type"),
    (create(input=[message("a" * 20_001)]), "input_too_long", "response.input"),
    (create(metadata={"a": "b" * 20_000}), "invalid_value", "response.metadata"),
    ({"type": "conversation.item.create", "item": SOUND}, "invalid_value", "item.content.0.type"),
    ({"type": "conversation.item.create", "item": {}}, "missing_parameter", "item"),
    ({"type": "response.cancel", "response_id": 1}, "invalid_value", "response_id"),
]


async def test_a_refused_event_is_named_and_changes_nothing(puppet):
    async with realtime(puppet) as client:
        for event, code, param in REFUSED:
            await client.socket.send(json.dumps({**event, "event_id": "mine"}))
            error = (await client.next())["error"]
            assert (error["code"], error["param"], error["event_id"]) == (code, param, "mine")
            assert error["type"] == "invalid_request_error"
        await client.send("session.update", session={})
        assert (await client.next())["session"] == client.created["session"]


async def test_a_socket_holds_256_responses(puppet):
    async with realtime(puppet) as client:
        for _ in range(257):
            await client.respond("Hi.")
        *created, refused = await client.pending()
        assert types(created) == ["response.created"] * 256
        assert refused["error"]["code"] == "overloaded"


async def test_a_model_with_no_voice_of_its_own_asks_for_one_only_to_speak(puppet, monkeypatch):
    capabilities = dataclasses.replace(puppet.prompter.capabilities, voices=(), needs_clip=True)
    monkeypatch.setattr(puppet.prompter, "capabilities", capabilities)
    async with realtime(puppet) as client:
        await client.send("session.update", session=output(speed=1.5))
        assert (await client.next())["type"] == "session.updated"
        await client.respond("Hi.")
        assert (await client.next())["error"]["code"] == "voice_required"


@pytest.mark.parametrize(
    ("instructions", "style"),
    [
        ("Read this aloud.", None),
        ("Read this aloud.\n\nDelivery instructions: Calm,\nand slow.", "Calm,\nand slow."),
        ("Read this aloud.\n\nDelivery style: Calm.", "Calm."),
        ("Do not add any other words. Calm.", "Calm."),
        ("Do not add any other words. ", None),
        ("Do not add any other words. You will receive partial sentences. Read them.", None),
    ],
)
def test_the_style_is_only_what_follows_a_clients_marker(instructions, style):
    assert Settings(instructions).options().instructions == style
    assert Settings(instructions, motet={"instructions": "Own."}).options().instructions == "Own."


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_second_response_is_due_only_when_the_first_has_been_heard(puppet, cancelled):
    async with realtime(puppet, max_queue=None) as client:
        await client.respond("A first answer that takes a long time to say. " * 10)
        await client.respond("The second.")
        first, second = await puppet.command(Submit), await puppet.command(Submit)
        assert first.job.starts_at is None and second.job.starts_at > time.monotonic() + 15
        puppet.sound(first.id, seconds=80)
        heard = (await client.until(DELTA))[-1]["response_id"]
        assert (await puppet.command(Retime)).starts_at == second.job.starts_at
        if cancelled:
            await client.send("response.cancel", response_id=heard)
        else:
            puppet.finish(first.id)
        retime = await puppet.command(Retime)
        wait = retime.starts_at - time.monotonic()
        assert retime.id == second.id and (wait < 0 if cancelled else wait > 40)


async def test_a_cancel_does_not_wait_for_a_clip(puppet, cloning):
    async with realtime(puppet) as client:
        await client.respond("Heard.")
        await puppet.submitted()
        await client.respond("Cloned.", motet={"ref_audio": cloning})
        encode = await puppet.command(Encode)
        await client.send("response.cancel")
        assert (await client.until("response.done"))[-1]["response"]["status"] == "cancelled"
        puppet._route(Encoded(encode.id, puppet.prompter.blank_clip(48_000)))
        created, done = await client.pending()
        assert (created["type"], done["response"]["status"]) == ("response.created", "cancelled")
