"""Both sockets on a real `motet serve`, with the voice that really speaks."""

import asyncio

import numpy as np
import pytest
from websockets import InvalidStatus

from tests.decoding import decode
from tests.server.sockets.talking import audio, of_type, realtime, stream, types

TEXT = "Good morning."


async def over_stream(server, text, **config):
    async with stream(server, **config) as client:
        await client.say(text)
        return await client.until("session.done")


@pytest.mark.parametrize(
    ("format", "media_type", "speed"),
    [("pcm", "audio/pcm", 1), pytest.param("mulaw", "audio/pcmu", 1.5, marks=pytest.mark.slow)],
)
async def test_a_seed_gives_the_same_samples_on_all_three_transports(
    demo_server, format, media_type, speed
):
    fields = {"seed": 7, "response_format": format, "speed": speed}
    expected = demo_server.speak(TEXT, **fields).content
    assert len(expected) > 2000
    assert audio(await over_stream(demo_server, TEXT, **fields)) == expected
    async with realtime(demo_server) as client:
        output = {"format": {"type": media_type}, "speed": speed}
        await client.respond(TEXT, motet={"seed": 7}, audio={"output": output})
        assert audio(await client.until("response.done")) == expected
        await client.respond(TEXT, motet={"seed": 8}, audio={"output": output})
        assert audio(await client.until("response.done")) != expected


async def test_in_a_container_each_sentence_is_a_file_in_one_frame(demo_server):
    text = "Yes. No."
    plain = await over_stream(demo_server, text, seed=1)
    files = await over_stream(demo_server, text, seed=1, response_format="flac")
    assert types(files) == ["audio.start", "binary", "audio.done"] * 2 + ["session.done"]
    lengths = [len(decode(frame["data"], "flac")[0]) for frame in of_type(files, "binary")]
    assert lengths == [done["total_bytes"] // 2 for done in of_type(plain, "audio.done")]


async def test_token_mode_speaks_before_the_text_ends_and_alike_however_it_was_cut(demo_server):
    config = {"seed": 1, "split_granularity": "token"}
    async with stream(demo_server, **config) as client:
        for character in "Good morning to all of ":
            await client.send("input.text", text=character)
        events = await client.until("binary")
        await client.say("you.")
        events += await client.until("session.done")
    assert events[-1]["total_sentences"] == 1
    whole = await over_stream(demo_server, "Good morning to all of you.", **config)
    # A generation that waits for text is decoded in other chunks, which may move the last bit.
    waited, at_once = (np.frombuffer(audio(e), np.int16).astype(int) for e in (events, whole))
    assert abs(waited - at_once).max() <= 1


@pytest.mark.slow
async def test_after_barging_in_the_engine_is_free_and_the_socket_speaks_again(demo_server):
    async with stream(demo_server, seed=7) as client:
        await client.say("This goes on and on, " * 100)
        await client.until("binary")
        await client.send("input.cancel")
        await client.until("audio.cancelled")
        await asyncio.to_thread(demo_server.wait_idle)
        await client.say(TEXT)
        again = audio(await client.until("session.done"))
    assert again == demo_server.speak(TEXT, seed=7).content


async def test_another_sites_page_is_refused_at_the_handshake(demo_server):
    with pytest.raises(InvalidStatus, match="403"):
        async with realtime(demo_server, origin="https://example.com"):
            pass
