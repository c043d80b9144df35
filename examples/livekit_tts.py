"""Speak into speech.wav with LiveKit's plugin. Needs `pip install livekit-plugins-openai`."""

import asyncio
import os
from pathlib import Path

from livekit.plugins import openai

url = os.environ.get("MOTET_URL", "http://127.0.0.1:8000")


async def speak(text):
    # In an agent, this is the `tts` of its `AgentSession`. `pcm` starts sooner than mp3.
    async with openai.TTS(
        base_url=f"{url}/v1", api_key=os.environ.get("MOTET_API_KEY", "none"), response_format="pcm"
    ) as tts:
        return await tts.synthesize(text).collect()


audio = asyncio.run(speak("Please remember to water the plants before you leave."))
Path("speech.wav").write_bytes(audio.to_wav_bytes())
