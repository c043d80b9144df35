"""`speak.py CLIENT BASE_URL KEY FILE SENTENCE...`: a stock client speaks into a file.

It runs in the clients' own environment. Each client is given the URL and the key, and otherwise
keeps its defaults, but for retries, which would hide a fault, and Pipecat's patience.
"""

import asyncio
import base64
import functools
import io
import sys
import wave
from pathlib import Path

import openai

client, base_url, key, file, *sentences = sys.argv[1:]
text = " ".join(sentences)
sdk = openai.AsyncOpenAI(base_url=base_url, api_key=key, max_retries=0)


def wav(pcm):
    data = io.BytesIO()
    with wave.open(data, "wb") as writer:
        writer.setparams((1, 2, 24000, 0, "NONE", ""))
        writer.writeframes(pcm)
    return data.getvalue()


async def openai_speech(voice="alloy"):
    return (await sdk.audio.speech.create(model="gpt-4o-mini-tts", voice=voice, input=text)).content


async def openai_voices(**source):
    voice = await sdk.audio.voices.create(name="from-sdk", consent="yes", **source)
    assert (voice.id, voice.object) == ("from-sdk", "audio.voice")
    audio = await openai_speech({"id": voice.id})
    assert (await sdk.audio.voices.delete(voice.id)).deleted
    return audio


async def openai_realtime():
    pcm = b""
    content = [{"type": "input_text", "text": text}]
    async with sdk.realtime.connect(model="gpt-realtime") as socket:
        await socket.session.update(session={"type": "realtime"})
        await socket.conversation.item.create(
            item={"type": "message", "role": "user", "content": content}
        )
        await socket.response.create()
        async for event in socket:
            type(event).model_validate(event.to_dict())  # the SDK itself parses without checking
            assert event.type != "error", event
            if event.type == "response.output_audio.delta":
                pcm += base64.b64decode(event.delta)
            if event.type == "response.done":
                assert event.response.status == "completed"
                return wav(pcm)
    raise AssertionError("the socket closed")


async def livekit(**options):
    from livekit.agents import APIConnectOptions
    from livekit.plugins.openai import TTS

    async with TTS(base_url=base_url, api_key=key, **options) as tts:
        stream = tts.synthesize(text, conn_options=APIConnectOptions(max_retry=0))
        return (await stream.collect()).to_wav_bytes()


async def pipecat(service, url):
    from pipecat.frames.frames import ErrorFrame, TTSAudioRawFrame, TTSSpeakFrame
    from pipecat.services.openai import tts
    from pipecat.tests.utils import run_test

    speaker = vars(tts)[service](base_url=url, api_key=key, stop_frame_timeout_s=60)
    frames = [TTSSpeakFrame(sentence) for sentence in sentences]
    down, up = await run_test(speaker, frames_to_send=frames, start_timeout=60)
    assert not [frame for frame in up if isinstance(frame, ErrorFrame)]
    return wav(b"".join(frame.audio for frame in down if isinstance(frame, TTSAudioRawFrame)))


async def agents(model):
    from agents.voice import OpenAIVoiceModelProvider, TTSModelSettings

    tts = OpenAIVoiceModelProvider(openai_client=sdk).get_tts_model(model)
    return wav(b"".join([pcm async for pcm in tts.run(text, TTSModelSettings())]))


async def litellm(model):
    from litellm import aspeech

    reply = await aspeech(
        model=model, voice="alloy", input=text, api_base=base_url, api_key=key, max_retries=0
    )
    return reply.content


realtime_url = base_url.replace("http", "ws", 1) + "/realtime"
CLIENTS = {
    "openai-speech": openai_speech,
    "openai-realtime": openai_realtime,
    "openai-alias": functools.partial(
        openai_voices, audio_sample=openai.omit, extra_body={"preset": "ada"}
    ),
    "openai-clone": functools.partial(openai_voices, audio_sample=Path(file)),
    "livekit": livekit,
    "livekit-tts-1": functools.partial(livekit, model="tts-1"),
    "pipecat-http": functools.partial(pipecat, "OpenAITTSService", base_url),
    "pipecat-realtime": functools.partial(pipecat, "OpenAIRealtimeTTSService", realtime_url),
    "agents-realtime": functools.partial(agents, None),
    "agents-http": functools.partial(agents, "gpt-4o-mini-tts"),
    "litellm-sse": functools.partial(litellm, "openai/gpt-4o-mini-tts"),
    "litellm-tts-1": functools.partial(litellm, "openai/tts-1"),
}
Path(file).write_bytes(asyncio.run(CLIENTS[client]()))
