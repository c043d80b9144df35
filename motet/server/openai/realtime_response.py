"""One Realtime response, as the events that its client receives."""

import base64
import random
import time
from collections.abc import Callable
from typing import Any

from motet.errors import RequestError
from motet.server.errors import describe
from motet.server.request_metrics import RequestMetrics
from motet.server.sockets.channel import Channel, pieces
from motet.speech.events import Audio, SegmentEnd, SegmentStart, Words
from motet.speech.output import Output


class Response:
    """A response is announced when it is made, and ends with exactly one `response.done`."""

    def __init__(
        self,
        number: int,
        channel: Channel,
        request_metrics: RequestMetrics,
        output: Output,
        text: str,
        metadata: dict[str, Any] | None,
        on_done: Callable[["Response", float], None],
    ) -> None:
        """`on_done` is told when the listener will have finished with this response."""
        self.id = new_id("resp")
        self.number = number
        """Its position among the socket's responses."""
        self.output = output
        self._channel = channel
        self._request_metrics = request_metrics
        self._text = text
        self._metadata = metadata
        self._on_done = on_done
        self.item_id: str | None = None
        """The item exists from the first audio on."""
        self._spoken_until = self._segment_end = 0
        """The indexes in the text at which the sent audio and the present segment end."""
        output.follow_words()
        request_metrics.begin(text)
        request_metrics.watch(output)
        self._post_response("response.created", status="in_progress", output=[])

    @property
    def unspoken(self) -> int:
        return len(self._text)

    async def run(self) -> None:
        try:
            async for event in self.output:
                match event:
                    case Audio():
                        await self._send(event)
                    case SegmentStart():
                        self._segment_end = event.segment.end
                    case Words():
                        self._note(event)
                    case SegmentEnd(finish_reason="stop"):
                        self._spoken_until = self._segment_end
        except RequestError as error:
            self.fail(error)
            return
        finish_reason = self.output.utterance.finish_reason
        self._request_metrics.end(finish_reason)
        if finish_reason == "length":
            self._finish("incomplete", reason="max_output_tokens")
        else:  # also after a guard's stop: on any other status, clients throw the whole text away
            self._finish("completed")

    def fail(self, error: RequestError) -> None:
        self._request_metrics.fail(error)
        self._finish("failed", error=describe(error).model_dump(exclude={"param"}))

    def cancel(self) -> None:
        self._request_metrics.end("cancelled")
        self._finish("cancelled", reason="client_cancelled")

    async def _send(self, audio: Audio) -> None:
        if not self.item_id:
            self._open_item()
        for piece in pieces(audio.data):
            self._post_part("response.output_audio.delta", delta=base64.b64encode(piece))
        self._request_metrics.count(audio)
        await self._channel.drained()

    def _note(self, words: Words) -> None:
        if words.words:
            self._spoken_until = words.words[-1].position + len(words.words[-1].written)

    def _open_item(self) -> None:
        self.item_id = new_id("item")
        self._post_item("response.output_item.added", self._item("in_progress", []))
        self._post_part("response.content_part.added", part={"type": "audio", "transcript": ""})
        self._post_part("response.output_audio_transcript.delta", delta=self._text)

    def _close_item(self, status: str) -> dict[str, Any]:
        """End the item. If it is incomplete, its transcript has only the words that were sent."""
        text = self._text
        if status == "incomplete":
            self._note(self.output.words_reached())
            text = text[: self._spoken_until]
        item = self._item(status, [{"type": "output_audio", "transcript": text}])
        self._post_part("response.output_audio.done")
        self._post_part("response.output_audio_transcript.done", transcript=text)
        self._post_part("response.content_part.done", part={"type": "audio", "transcript": text})
        self._post_item("response.output_item.done", item)
        return item

    def _finish(self, status: str, **details: object) -> None:
        self.output.cancel()
        # A client that cancels a response also stops playing it.
        self._on_done(self, time.monotonic() if status == "cancelled" else self.output.ends_at)
        item_status = "completed" if status == "completed" else "incomplete"
        finish_reason = self.output.utterance.finish_reason
        self._post_response(
            "response.done",
            status=status,
            status_details={"type": status, **details} if details else None,
            output=[self._close_item(item_status)] if self.item_id else [],
            usage=self.output.utterance.usage.as_dict(),
            **({"finish_reason": finish_reason} if finish_reason == "guard" else {}),
        )

    def _item(self, status: str, content: list[dict[str, str]]) -> dict[str, Any]:
        return {
            "id": self.item_id,
            "object": "realtime.item",
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _post_response(self, type: str, **fields: object) -> None:
        known = {"id": self.id, "object": "realtime.response", "metadata": self._metadata}
        self._channel.post(event(type, response=known | fields))

    def _post_item(self, type: str, item: dict[str, Any]) -> None:
        self._channel.post(event(type, response_id=self.id, output_index=0, item=item))

    def _post_part(self, type: str, **fields: object) -> None:
        place = {"item_id": self.item_id, "output_index": 0, "content_index": 0}
        self._channel.post(event(type, response_id=self.id, **place, **fields))


def event(type: str, **fields: object) -> dict[str, object]:
    return {"type": type, "event_id": new_id("event"), **fields}


def new_id(kind: str) -> str:
    return f"{kind}_{random.getrandbits(96):024x}"
