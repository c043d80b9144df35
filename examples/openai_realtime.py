"""Read a sentence into speech.wav over Realtime. Needs `pip install 'openai[realtime]'`."""

import base64
import os
import wave

from openai import OpenAI

url = os.environ.get("MOTET_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("MOTET_API_KEY", "none"))
part = {"type": "input_text", "text": "Please remember to water the plants before you leave."}

with client.realtime.connect(model="gpt-realtime") as socket, wave.open("speech.wav", "wb") as wav:
    wav.setparams((1, 2, 24000, 0, "NONE", ""))
    socket.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
    socket.response.create()
    for event in socket:
        if event.type == "response.output_audio.delta":
            wav.writeframes(base64.b64decode(event.delta))
        elif event.type == "error":
            raise SystemExit(event.error.message)
        elif event.type == "response.done":
            if event.response.status != "completed":
                raise SystemExit(event.response.status_details)
            break
