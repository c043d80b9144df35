"""The messages that Cartesia's clients receive, on the socket and as server-sent events."""

import base64
import time

from motet.errors import RequestError
from motet.server.cartesia.errors import error_fields
from motet.server.dialects import audio_pieces, status_of, unusual_finish
from motet.server.sockets.contexts import Message
from motet.speech.events import Audio, Done, Event, Flushed, Words


class Messages:
    """Translates the events of one turn."""

    def __init__(self, context_id: str | None) -> None:
        self._context_id = context_id
        self._flush_id = 1
        self._last_chunk_at = time.monotonic()

    def translate(self, event: Event) -> list[Message]:
        match event:
            case Audio():
                now = time.monotonic()
                step_ms, self._last_chunk_at = round(1000 * (now - self._last_chunk_at), 1), now
                return [
                    self._partial("chunk", step_time=step_ms, data=base64.b64encode(piece))
                    for piece in audio_pieces(event.data)
                ]
            case Words(words):
                times = {
                    "words": [word.written for word in words],  # LiveKit seeks each in its text
                    "start": [round(word.start, 3) for word in words],
                    "end": [round(word.end, 3) for word in words],
                }
                return [self._partial("timestamps", word_timestamps=times)]
            case Flushed():
                message = self._partial("flush_done", flush_done=True)
                self._flush_id += 1
                return [message]
            case Done():
                done = {"type": "done", "context_id": self._context_id, "done": True}
                return [{**done, "status_code": 200, **unusual_finish(event)}]
        return []

    def _partial(self, type: str, **fields: object) -> Message:
        return {
            "type": type,
            "context_id": self._context_id,
            "done": False,
            "status_code": 206,
            "flush_id": self._flush_id,
            **fields,
        }


def error_message(error: RequestError, context_id: str | None, request_id: str) -> Message:
    return {
        "type": "error",
        "context_id": context_id,
        "done": False,  # LiveKit tests this first, and would take a true one for success
        "status_code": status_of(error),
        **error_fields(error, request_id),
    }
