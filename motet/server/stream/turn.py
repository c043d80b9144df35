"""Translates one utterance into the stream socket's messages, which call a segment a sentence."""

import asyncio
from dataclasses import dataclass
from typing import Any

from motet.errors import RequestError
from motet.server.errors import error_type
from motet.server.sockets.channel import Channel, pieces
from motet.server.state import ServerState
from motet.speech.events import Audio, Flushed, SegmentEnd, SegmentStart, Words
from motet.speech.output import Packaging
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

    def __init__(self, server: ServerState, channel: Channel, config: Config, index: int) -> None:
        self.index = index
        self.commits_waiting = 0
        self._channel = channel
        self._config = config
        self._utterance = server.speech.open(config.resolved, config.granularity)
        packaging: Packaging = "segment_streams" if config.stream_audio else "segment_files"
        self._output = server.speech.output(self._utterance, packaging)
        self._request_metrics = server.track("ws", f"{config.session_id}.{index}")
        self._request_metrics.watch(self._output)
        self._ended = asyncio.Event()
        self._failed = False
        self._commits_answered = 0
        self._sentences = self._sentences_committed = 0
        self._sentence_open = False
        self._sentence_bytes = 0

    @property
    def unspoken(self) -> int:
        return 0 if self._failed else self._utterance.unspoken

    def would_add(self, text: str) -> int:
        return self._utterance.would_add(text)

    def write(self, text: str) -> None:
        self._utterance.write(text)

    def commit(self) -> None:
        self.commits_waiting += 1
        self._utterance.flush()
        if self._failed:
            self._answer_commit()

    def end(self) -> None:
        self._utterance.end()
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
        self._output.cancel()
        self._request_metrics.fail(error)
        self._channel.post(error_event(error, self.index))
        self._cut_sentence("error")
        while self.commits_waiting:
            self._answer_commit()

    def cancel(self) -> None:
        self._output.cancel()
        self._request_metrics.end("cancelled")
        self._cut_sentence("cancelled")

    async def _speak(self) -> None:
        async for event in self._output:
            match event:
                case SegmentStart():
                    self._open_sentence(event.segment.own_text)
                case Audio():
                    await self._send(event)
                case Words():
                    self._send_words(event)
                case SegmentEnd():
                    self._close_sentence(event.finish_reason)
                case Flushed():
                    self._answer_commit()

    def _open_sentence(self, text: str) -> None:
        self._post(
            "audio.start",
            sentence_index=self._sentences,
            sentence_text="" if self._config.granularity == "token" else text,
            format=self._output.spec.format,
            sample_rate=self._output.spec.sample_rate,
        )
        self._sentences += 1
        self._sentence_open = True
        self._sentence_bytes = 0

    async def _send(self, audio: Audio) -> None:
        for frame in pieces(audio.data) if self._config.stream_audio else [audio.data]:
            self._channel.post(frame)
        self._sentence_bytes += len(audio.data)
        self._request_metrics.count(audio)
        await self._channel.drained()

    def _send_words(self, words: Words) -> None:
        index = self._sentences - 1
        self._post("audio.timestamps", sentence_index=index, timestamps=words.as_dicts())

    def _cut_sentence(self, finish_reason: str) -> None:
        if self._sentence_open and (words := self._output.words_reached()).words:
            self._send_words(words)
        self._close_sentence(finish_reason)

    def _close_sentence(self, finish_reason: str) -> None:
        if self._sentence_open:
            self._sentence_open = False
            self._post(
                "audio.done",
                sentence_index=self._sentences - 1,
                total_bytes=self._sentence_bytes,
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
