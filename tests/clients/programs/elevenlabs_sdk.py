"""ElevenLabs' Python SDK speaks over HTTP and the socket."""

import base64
import re

from cases import BASE_URL, KEY, RATE, TEXT, WS_URL, save, tokens
from elevenlabs import ElevenLabs
from elevenlabs.core import ApiError

client = ElevenLabs(api_key=KEY, base_url=BASE_URL)
speech = client.text_to_speech
speech._ws_base_url = WS_URL  # the SDK has no setting for a socket without TLS


def save_timed(case, replies):
    pcm, text, starts = b"", "", []
    for reply in replies:
        pcm += base64.b64decode(reply.audio_base_64)
        if reply.alignment:
            text += "".join(reply.alignment.characters)
            starts += reply.alignment.character_start_times_seconds
    assert text == TEXT
    save(
        case, pcm=pcm, words=[(word[0], starts[word.start()]) for word in re.finditer(r"\S+", text)]
    )


raw = {"text": TEXT, "output_format": f"pcm_{RATE}"}
save("whole", file=b"".join(speech.convert("ada", text=TEXT)))
save("stream", file=b"".join(speech.stream("ada", text=TEXT, output_format="opus_48000_64")))
save_timed("whole-timed", [speech.convert_with_timestamps("ada", **raw)])
save_timed("stream-timed", speech.stream_with_timestamps("ada", **raw))
words = iter(tokens(TEXT))
save("socket", file=b"".join(speech.convert_realtime("ada", text=words)))

assert client.models.list()[0].can_do_text_to_speech
assert client.voices.get("ada").category == "premade"
try:
    b"".join(speech.convert("nobody", text=TEXT))
except ApiError as error:
    ids = [voice.voice_id for voice in client.voices.search().voices]
    save("voices", ids=ids, missing=error.body["detail"]["status"])
