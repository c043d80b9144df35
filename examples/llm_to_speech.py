"""Speak an LLM's answer into speech.wav while it is written. Needs `pip install openai websockets`.

    LLM_URL=http://127.0.0.1:11434/v1 LLM_MODEL=llama3.2 python llm_to_speech.py "Tell me a story."

Any server of OpenAI's chat API will do. `token` mode, which speaks from the first words on, is for
Qwen3-TTS and the demo voice: on other models, use `sentence`.
"""

import asyncio
import json
import os
import sys
import wave

from openai import AsyncOpenAI
from websockets.asyncio.client import connect

url = os.environ.get("MOTET_URL", "http://127.0.0.1:8000").replace("http", "ws", 1)
headers = {"Authorization": f"Bearer {os.environ.get('MOTET_API_KEY', 'none')}"}
llm = AsyncOpenAI(base_url=os.environ["LLM_URL"], api_key=os.environ.get("LLM_API_KEY", "none"))


async def write(socket, question):
    await socket.send(json.dumps({"type": "session.config", "split_granularity": "token"}))
    answer = await llm.chat.completions.create(
        model=os.environ["LLM_MODEL"], messages=[{"role": "user", "content": question}], stream=True
    )
    async for chunk in answer:
        if chunk.choices and (text := chunk.choices[0].delta.content):
            await socket.send(json.dumps({"type": "input.text", "text": text}))
    await socket.send(json.dumps({"type": "input.done"}))


async def listen(socket, wav):
    while True:
        message = await socket.recv()
        if isinstance(message, bytes):
            wav.writeframes(message)  # 16-bit mono at 24 kHz: a real agent plays it here
        elif (event := json.loads(message))["type"] == "error":
            raise RuntimeError(event["message"])
        elif event["type"] == "session.done":
            return


async def main():
    async with connect(f"{url}/v1/audio/speech/stream", additional_headers=headers) as socket:
        with wave.open("speech.wav", "wb") as wav:
            wav.setparams((1, 2, 24000, 0, "NONE", ""))
            await asyncio.gather(write(socket, sys.argv[1]), listen(socket, wav))


asyncio.run(main())
