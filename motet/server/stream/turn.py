"""One utterance on the stream socket, as the messages that its client receives."""

import asyncio
from dataclasses import dataclass
from typing import Any

from motet.audio.encoder import Encoder
from motet.errors import RequestError
from motet.server.errors import error_type
from motet.server.sockets.channel import Channel, pieces
from motet.server.state import ServerState
from motet.speech.events import Flushed, SegmentEnd, SegmentStart
from motet.speech.resolved import ResolvedRequest
from motet.text.splitter import Granularity


@dataclass(frozen=True, slots=True)
class Config:
    session_id: str
    resolved: ResolvedRequest
    granularity: Granularity
    stream_audio: bool


class Turn:
    """After a failure it speaks no more, but still answers `commit` and `end`."""

    _encoder: Encoder
    """Each sentence has its own, so that its tail is heard and, in a container, it is a file."""

    def __init__(self, server: ServerState, channel: Channel, config: Config, index: int) -> None:
        self.index = index
        self.commits_waiting = 0
        self._channel = channel
        self._config = config
        self._utterance = server.speech.open(config.resolved, config.granularity)
        self._request_metrics = server.track("ws", f"{config.session_id}.{index}")
        self._request_metrics.voice, self._request_metrics.utterance = (
            config.resolved.voice,
            self._utterance,
        )
        self._ended = asyncio.Event()
        self._failed = False
        self._commits_answered = 0
        self._sentences = self._sentences_committed = 0
        self._sentence_open = False
        self._sent_bytes, self._sent_seconds = 0, 0.0  # of the latest sentence

    @property
    def unspoken(self) -> int:
        return 0 if self._failed else self._utterance.unspoken

    def write(self, text: str) -> None:
        self._utterance.write(text)
        self._request_metrics.characters += len(text)
        self._request_metrics.rest()

    def commit(self) -> None:
        self.commits_waiting += 1
        self._utterance.flush()
        self._request_metrics.rest()
        if self._failed:
            self._answer_commit()

    def end(self) -> None:
        self._utterance.end()
        self._request_metrics.rest()
        self._ended.set()

    async def run(self) -> None:
        try:
            await self._speak()
        except RequestError as error:
            self.fail(error)
        await self._ended.wait()
        self._request_metrics.end(self._utterance.finish_reason)
        self._post(
            "session.done", session_id=self._config.session_id, total_sentences=self._sentences
        )

    def fail(self, error: RequestError) -> None:
        if self._failed:
            return
        self._failed = True
        self._utterance.cancel()
        self._request_metrics.fail(error)
        self._channel.post(error_event(error, self.index))
        self._close_sentence("error")
        while self.commits_waiting:
            self._answer_commit()

    def cancel(self) -> None:
        self._utterance.cancel()
        self._request_metrics.end("cancelled")
        self._close_sentence("cancelled")

    async def _speak(self) -> None:
        held: list[bytes] = []
        async for event in self._utterance:
            match event:
                case SegmentStart():
                    self._open_sentence(event.text)
                case bytes() if self._config.stream_audio:
                    await self._send(await self._encoder.encode(event))
                case bytes():
                    held.append(event)
                case SegmentEnd():
                    tail = self._encoder.whole(b"".join(held)) if held else self._encoder.finish()
                    await self._send(await tail)
                    held.clear()
                    self._close_sentence(event.finish_reason)
                case Flushed():
                    self._answer_commit()

    def _open_sentence(self, text: str) -> None:
        resolved = self._config.resolved
        format, rate = resolved.options.response_format, resolved.options.rate
        self._encoder = Encoder(
            format, resolved.capabilities.sample_rate, rate, resolved.options.speed
        )
        self._request_metrics.began = self._utterance.text_at or self._request_metrics.began
        self._post(
            "audio.start",
            sentence_index=self._sentences,
            sentence_text=text,
            format=format,
            sample_rate=rate,
        )
        self._sentences += 1
        self._sentence_open = True
        self._sent_bytes, self._sent_seconds = 0, 0.0

    async def _send(self, audio: bytes) -> None:
        if audio:
            await self._channel.drained()
            for frame in pieces(audio) if self._config.stream_audio else [audio]:
                self._channel.post(frame)
            self._request_metrics.audio(self._encoder.seconds - self._sent_seconds)
            self._sent_bytes += len(audio)
            self._sent_seconds = self._encoder.seconds

    def _close_sentence(self, finish_reason: str) -> None:
        if self._sentence_open:
            self._sentence_open = False
            self._post(
                "audio.done",
                sentence_index=self._sentences - 1,
                total_bytes=self._sent_bytes,
                error=finish_reason == "error",
                finish_reason=finish_reason,
            )

    def _answer_commit(self) -> None:
        self._post(
            "input.committed",
            session_id=self._config.session_id,
            segment_index=self._commits_answered,
            segment_sentences=self._sentences - self._sentences_committed,
            total_sentences=self._sentences,
        )
        self.commits_waiting -= 1
        self._commits_answered += 1
        self._sentences_committed = self._sentences

    def _post(self, type: str, **fields: object) -> None:
        self._channel.post({"type": type, "utterance_index": self.index, **fields})


def error_event(error: RequestError, utterance_index: int | None) -> dict[str, Any]:
    return {
        "type": "error",
        "message": error.message,
        "error_type": error_type(error.code),
        "code": error.code,
        "param": error.param,
        "utterance_index": utterance_index,
    }
