"""LiveKit's Cartesia and ElevenLabs plugins speak, with their default voices and formats."""

import asyncio

import aiohttp
from cases import BASE_URL, KEY, LONG_TEXT, PATIENCE, TEXT, save, tokens
from livekit import rtc
from livekit.agents import APIConnectOptions
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT
from livekit.plugins import cartesia, elevenlabs

OPTIONS = APIConnectOptions(max_retry=0, timeout=PATIENCE)


async def speak(name, tts):
    frame = await tts.synthesize(TEXT, conn_options=OPTIONS).collect()
    save(f"{name}-http", file=frame.to_wav_bytes())

    # A barge-in: LiveKit drops the stream, and uses the same socket for the next turn.
    async with tts.stream(conn_options=OPTIONS) as interrupted:
        interrupted.push_text(LONG_TEXT[:200])
        await anext(interrupted)

    async with tts.stream(conn_options=OPTIONS) as stream:
        for token in tokens(TEXT):
            stream.push_text(token)
        stream.end_input()
        frames = [event.frame async for event in stream]
    timed = [word for frame in frames for word in frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, ())]
    words = [(word.strip(), word.start_time) for word in timed]
    save(f"{name}-socket", file=rtc.combine_audio_frames(frames).to_wav_bytes(), words=words)
    await tts.aclose()


async def main():
    async with aiohttp.ClientSession() as session:
        common = {"api_key": KEY, "http_session": session}
        await speak("cartesia", cartesia.TTS(base_url=BASE_URL, **common))
        await speak("elevenlabs", elevenlabs.TTS(base_url=f"{BASE_URL}/v1", **common))


asyncio.run(main())
