"""A LiveKit agent that answers a question into speech.wav, through LiveKit's Cartesia plugin.

Needs `pip install 'livekit-agents[cartesia,openai]'`, and an LLM with OpenAI's API at LLM_URL. The
plugin streams the LLM's text to motet and gets word times back. In a room, those time the captions
and cut the transcript at an interruption.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import aiohttp
from livekit import rtc
from livekit.agents import Agent, AgentSession
from livekit.agents.voice.io import AudioOutput, AudioOutputCapabilities
from livekit.plugins import cartesia, openai


class WavOutput(AudioOutput):
    """Stands where an agent has its room."""

    def __init__(self):
        super().__init__(label="wav", capabilities=AudioOutputCapabilities(pause=False))
        self.frames = []

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.frames:
            self.on_playback_started(created_at=time.time())
        self.frames.append(frame)

    def flush(self):
        super().flush()
        if self.frames:
            audio, self.frames = rtc.combine_audio_frames(self.frames), []
            Path("speech.wav").write_bytes(audio.to_wav_bytes())
            self.on_playback_finished(playback_position=audio.duration, interrupted=False)

    def clear_buffer(self):
        pass


async def answer(question):
    llm = openai.LLM(
        base_url=os.environ["LLM_URL"],
        api_key=os.environ.get("LLM_API_KEY", "none"),
        model=os.environ["LLM_MODEL"],
    )
    async with aiohttp.ClientSession() as http_session:  # in a job, LiveKit provides this
        tts = cartesia.TTS(
            base_url=os.environ.get("MOTET_URL", "http://127.0.0.1:8000"),
            api_key=os.environ.get("MOTET_API_KEY", "none"),
            http_session=http_session,
        )
        session = AgentSession(
            llm=llm,
            tts=tts,
            use_tts_aligned_transcript=True,
            vad=None,  # this agent has no microphone
            turn_handling={"turn_detection": "manual"},
        )
        session.output.audio = WavOutput()
        await session.start(Agent(instructions="Answer briefly."), record=False)
        reply = await session.generate_reply(user_input=question)
        print("The caller heard:", reply.chat_items[-1].text_content)
        await session.aclose()


asyncio.run(answer(sys.argv[1]))
