"""Shows what a request would give the model, without running it."""

import asyncio

from pydantic import BaseModel, ConfigDict

from motet.speech.resolved import ResolvedRequest
from motet.text.segmenter import Flush


class PreviewSegment(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    text: str
    """What the model is given. It is empty only for a pause that opens the text or a turn."""
    start: int
    """Where the segment starts in the text, or in its turn's text, counted in code points."""
    end: int
    pause_after: float
    """The seconds of silence that follow it."""
    voice: str | None = None
    """The voice that speaks it. Only a dialogue has this."""
    turn: int | None = None
    """Its index in `turns`. Only a dialogue has this."""


class Preview(BaseModel):
    segments: list[PreviewSegment]


async def preview(resolved: ResolvedRequest, text: str) -> Preview:
    """List the segments. One with nothing to say is left out, and the one before gets its pause."""
    segmenter = resolved.read(text, "none")
    shown: list[PreviewSegment] = []
    while not isinstance(segment := segmenter.take(most_reads=2), Flush):
        await asyncio.sleep(0)  # A long text must not delay the worker's streams.
        if segment is None or not (segment.text or segment.pause_after):
            continue
        turn = segment.turn if resolved.turns else None
        if shown and not segment.text and shown[-1].turn == turn:
            shown[-1].pause_after += segment.pause_after
            continue
        shown += (
            PreviewSegment(
                text=part.text,
                start=part.start,
                end=part.end,
                pause_after=part.pause_after,
                voice=resolved.for_segment(part).voice if resolved.turns else None,
                turn=part.turn if resolved.turns else None,
            )
            for part in segment.parts or [segment]
        )
    return Preview(segments=shown)
