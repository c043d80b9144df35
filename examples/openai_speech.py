"""Stream speech into speech.mp3 with OpenAI's SDK. Needs `pip install openai`."""

import os

from openai import OpenAI

url = os.environ.get("MOTET_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("MOTET_API_KEY", "none"))

with client.audio.speech.with_streaming_response.create(
    model="tts-1",
    voice="alloy",
    input="Please remember to water the plants before you leave.",
    extra_body={"language": "en"},  # motet's own fields go here
) as response:
    response.stream_to_file("speech.mp3")
