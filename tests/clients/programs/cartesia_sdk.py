"""Cartesia's Python SDK speaks over HTTP, server-sent events and the socket."""

import cartesia
import numpy as np
from cases import BASE_URL, KEY, LONG_TEXT, RATE, TEXT, WS_URL, save, tokens

client = cartesia.Cartesia(api_key=KEY, base_url=BASE_URL, websocket_base_url=WS_URL, max_retries=0)
voice = {"mode": "id", "id": "ada"}
request = {"model_id": "sonic-3", "voice": voice}
floats = {"container": "raw", "encoding": "pcm_f32le", "sample_rate": RATE}


def save_events(case, events):
    audio, words = b"", []
    for event in events:
        type(event).model_validate(event.to_dict())  # the SDK itself parses without checking
        assert event.type != "error", event
        if event.type == "chunk":
            audio += event.audio
        elif event.type == "timestamps":
            words += zip(event.word_timestamps.words, event.word_timestamps.start, strict=True)
    assert event.type == "done"
    save(case, pcm=(np.frombuffer(audio, "<f4") * 32767).astype("<i2").tobytes(), words=words)


wav = floats | {"container": "wav", "sample_rate": 44_100}
save("bytes", file=client.tts.generate(**request, transcript=TEXT, output_format=wav).read())

events = client.tts.generate_sse(
    **request, transcript=TEXT, output_format=floats, add_timestamps=True
)
save_events("sse", events)

with client.tts.websocket_connect() as socket:
    interrupted = socket.context(**request)
    interrupted.push(LONG_TEXT)
    next(interrupted.receive())
    interrupted.cancel()

    context = socket.context(**request, output_format=floats, add_timestamps=True)
    for token in tokens(TEXT):
        context.push(token)
    context.no_more_inputs()
    # Audio that was on its way at the cancel is handed to whichever context reads next.
    own = (event for event in context.receive() if event.context_id == context._context_id)
    save_events("socket", own)

voices = list(client.voices.list(limit=1))
for listed in voices:
    type(listed).model_validate(listed.to_dict())
try:
    client.voices.get("nobody")
except cartesia.NotFoundError as error:
    save("voices", ids=[listed.id for listed in voices], missing=error.body["error_code"])
