"""Runs a batch: finds the rows that need making, and keeps the engine full until they are made."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path
from typing import Any, Protocol

from motet.errors import MotetError, RequestError
from motet.library.asynchronous import AsyncSynthesizer, Speech
from motet.library.batch.compression import Compressors
from motet.library.batch.folder import OutputFolder, Tally, open_folder
from motet.library.batch.reading import Record
from motet.library.batch.rows import Row, RowParser
from motet.speech.request import SpeechRequest

MOST_ROWS = 1024
"""Rows in progress at once. That is twice the slots of a large GPU, so that no slot waits."""
MOST_CHARACTERS = 400_000
"""The text of the rows in progress. Their audio is in memory, at about 3 kB for each character."""
MOST_CLIPS = 64
"""Different clips among the rows in progress."""


class Observer(Protocol):
    def on_bad_row(self, line: int, error: str) -> None: ...

    def on_planned(self, tally: Tally, ignored: set[str]) -> None:
        """Every row has been checked. If any is to be made, the model is loaded next."""

    def on_started(self) -> None:
        """The model is ready."""

    def on_finished_row(self, characters: int, audio_seconds: float) -> None:
        """A row that was to be made is done, or has failed."""


async def run_batch(
    records: Iterator[Record],
    parser: RowParser,
    output: Path,
    synthesizer: AbstractAsyncContextManager[AsyncSynthesizer],
    observer: Observer,
) -> Tally:
    """Make the files that are missing or have changed. With none, no model is loaded."""
    first = next(records, None)  # A file that cannot be read at all leaves no folder behind.
    if first is None:
        raise MotetError("The file has no rows to speak.")
    with open_folder(output) as folder:
        for number, record in enumerate(itertools.chain([first], records), 1):
            row = folder.add(parser.parse(record, number))
            if row.error:
                observer.on_bad_row(row.line, row.error)
            await asyncio.sleep(0)  # Ctrl-C takes effect only here.
        folder.reuse_moved_rows()
        folder.write_manifest()
        observer.on_planned(tally := folder.tally(), parser.ignored)
        if tally.to_do:
            try:
                async with synthesizer as started:
                    observer.on_started()
                    with closing(Compressors()) as compressors:
                        await _Maker(folder, parser, started, compressors, observer).make_all()
            finally:
                folder.write_manifest()
        return folder.tally()


class _Maker:
    """Makes many rows at once, within the limits that bound the memory."""

    def __init__(
        self,
        folder: OutputFolder,
        parser: RowParser,
        synthesizer: AsyncSynthesizer,
        compressors: Compressors,
        observer: Observer,
    ) -> None:
        self._folder, self._parser, self._observer = folder, parser, observer
        self._synthesizer, self._compressors = synthesizer, compressors
        self._characters = 0
        self._rows_by_clip: Counter[str | None] = Counter()
        self._row_ended = asyncio.Event()

    async def make_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for row in self._folder.rows_to_do():
                    try:
                        request = self._parser.request(row.fields)
                    except MotetError as error:  # Its clip has gone since the rows were checked.
                        self._fail(row, error)
                        continue
                    while not self._has_room(request):
                        self._row_ended.clear()
                        await self._row_ended.wait()
                    self._characters += len(request.text)
                    self._rows_by_clip[request.ref_audio] += 1
                    tasks.create_task(self._make(row, request))
        except ExceptionGroup as errors:  # A full disk or a lost engine fails every row alike.
            raise errors.exceptions[0] from None

    def _has_room(self, request: SpeechRequest) -> bool:
        clips = self._rows_by_clip
        return (
            clips.total() < MOST_ROWS
            and self._characters + len(request.text) <= MOST_CHARACTERS
            and (request.ref_audio in clips or len(clips) < MOST_CLIPS)
        )

    async def _make(self, row: Row, request: SpeechRequest) -> None:
        try:
            audio, speech = await self._speak(request)
        except RequestError as error:
            self._fail(row, error)
        else:
            await self._folder.publish(row, audio, _describe(speech))
            self._observer.on_finished_row(len(request.text), speech.seconds)
        self._characters -= len(request.text)
        self._rows_by_clip -= Counter([request.ref_audio])
        self._row_ended.set()

    async def _speak(self, request: SpeechRequest) -> tuple[bytes, Speech]:
        spec = request.audio_spec
        if not spec.is_compressed:
            speech = await self._synthesizer.say_parsed(request.text, request)
            return speech.audio, speech
        as_pcm = {"response_format": "pcm", "sample_rate": spec.sample_rate, "bit_rate": None}
        speech = await self._synthesizer.say_parsed(request.text, request.model_copy(update=as_pcm))
        return await self._compressors.compress(speech.audio, spec), speech

    def _fail(self, row: Row, error: MotetError) -> None:
        self._folder.fail(row, str(error))
        self._observer.on_bad_row(row.line, str(error))
        self._observer.on_finished_row(row.characters, 0.0)


def _describe(speech: Speech) -> dict[str, Any]:
    """Return what the manifest says of a row's audio."""
    take: dict[str, Any] = {
        "seconds": round(speech.seconds, 3),
        "seed": speech.seed,
        "finish_reason": speech.finish_reason,
    }
    if speech.lost_text:
        take["lost_text"] = speech.lost_text
    if speech.words is not None:
        take["words"] = [
            {"word": each.word, "start": round(each.start, 3), "end": round(each.end, 3)}
            for each in speech.words
        ]
    return take
