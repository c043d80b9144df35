"""Runs the text stage as an utterance does."""

from motet.text.segment import Segment
from motet.text.segmenter import Segmenter, TextRules
from motet.text.splitter import SEGMENT_SIZE


def segments(pieces, mode="none", flush=True, size=SEGMENT_SIZE, **rules):
    """Write each piece and take what is ready. A piece that is None is a flush."""
    segmenter, taken = Segmenter(TextRules(size, **rules), mode), []
    for piece in [*([pieces] if isinstance(pieces, str) else pieces), *[None] * flush]:
        segmenter.flush() if piece is None else segmenter.write(piece)
        taken += iter(segmenter.take, None)
    assert not (flush and segmenter.waiting)
    return [segment for segment in taken if isinstance(segment, Segment)]


def heard(pieces, mode="none", **rules):
    """Each generation's text, and each silence in seconds."""
    found = segments(pieces, mode, **rules)
    return [part for segment in found for part in (segment.text, segment.pause_after) if part]
