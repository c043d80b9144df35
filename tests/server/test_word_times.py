"""Word times on motet's own transports. How exact they are is tested in `tests/speech`."""

import asyncio
import json

from tests.server.sockets.talking import of_type, realtime, stream, types

TEXT = "One more word follows here, and then many more words that nobody is going to hear."


def words(events):
    return [word for event in events for word in event.get("timestamps", ())]


async def test_server_sent_events_count_from_the_start_of_the_reply(puppet):
    text = 'Hi there. <break time="2s"/> Bye.'
    body = {"input": text, "stream_format": "sse", "word_timestamps": True}
    reply = asyncio.create_task(puppet.http.post("/v1/audio/speech", json=body))
    for _ in range(2):
        await puppet.speak(seconds=0.8)
    events = [json.loads(line[6:]) for line in (await reply).text.split("\n\n")[:-1]]
    hi, there, bye = words(of_type(events, "speech.audio.timestamps"))
    assert [hi["word"], there["word"], bye["word"]] == ["Hi", "there.", "Bye."]
    assert (
        hi["end_ms"] <= there["start_ms"] < 800 and 2700 <= bye["start_ms"] < bye["end_ms"] <= 3600
    )


async def test_the_stream_socket_sends_times_before_each_audio_done(puppet):
    async with stream(puppet, word_timestamps=True) as client:
        await client.say("Hi there. Bye.")
        for _ in range(2):
            await puppet.speak(seconds=0.8)
        events = await client.until("session.done")
    sentence = ["audio.start", "binary", "audio.timestamps", "audio.done"]
    assert types(events) == [*sentence, *sentence, "session.done"]
    assert [word["word"] for word in words(events)] == ["Hi", "there.", "Bye."]
    assert words(events)[-1]["start_ms"] >= 800


async def test_a_cancelled_sentence_gets_times_for_what_was_sent(puppet):
    async with stream(puppet, word_timestamps=True) as client:
        await client.say(TEXT)
        puppet.sound(await puppet.submitted(), 0.8)
        await client.until("binary")
        await client.send("input.cancel")
        events = await client.until("audio.cancelled")
    assert types(events) == ["audio.timestamps", "audio.done", "audio.cancelled"]
    reached = [word["word"] for word in words(events)]
    assert 1 <= len(reached) <= 6 and reached == TEXT.split()[: len(reached)]


async def test_a_truncated_realtime_response_has_the_transcript_of_what_was_sent(puppet):
    async with realtime(puppet) as client:
        await client.respond(f'First. <break time="1s"/> {TEXT}')
        await puppet.speak(seconds=0.8)
        puppet.sound(await puppet.submitted(), 0.8)
        received = 0
        while received < 2.6 * 64_000:  # of base64
            delta = (await client.until("response.output_audio.delta"))[-1]
            received += len(delta["delta"])
        cut = {"item_id": delta["item_id"], "content_index": 0, "audio_end_ms": 2000}
        await client.send("conversation.item.truncate", **cut)
        *_, done, truncated = await client.until("conversation.item.truncated")
    assert truncated.items() >= cut.items() and done["response"]["status"] == "cancelled"
    transcript = done["response"]["output"][0]["content"][0]["transcript"]
    reached = transcript.removeprefix('First. <break time="1s"/> ').split()
    assert 1 <= len(reached) <= 6 and reached == TEXT.split()[: len(reached)]
