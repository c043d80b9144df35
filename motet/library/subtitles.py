"""Turns word times into subtitles: SRT or WebVTT, in cues of a readable length."""

import html
import os
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal, TypeAlias

import regex

from motet.errors import MotetError
from motet.speech.events import WordTime
from motet.text.abbreviations import ends_in_abbreviation

SubtitleFormat: TypeAlias = Literal["srt", "vtt"]

LINE_COLUMNS = 42
"""The width of a line. A cue has one or two lines, and a Chinese character takes two columns."""
MAX_CUE_SECONDS = 7.0
_PAUSE_SECONDS = 1.0
"""A silence of this length ends a cue."""
_LINGER_SECONDS = 0.5
"""A cue stays this long after its last word, unless the next cue begins."""
_CLAUSE_BONUS_COLUMNS = 24
"""A cut after a comma is better than an even cut, unless its halves differ by this much more."""

_ENDS_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}…][\p{Pe}\p{Quotation_Mark}]*$")
_ENDS_CLAUSE = regex.compile(r"[\p{Terminal_Punctuation}—–][\p{Pe}\p{Quotation_Mark}]*$")
_SRT_MARKUP = regex.compile(r"<(?=[/A-Za-z])|\{(?=\\)|--(?=>)")


def format_of(path: str | os.PathLike[str]) -> SubtitleFormat:
    match Path(path).suffix.lower():
        case ".srt":
            return "srt"
        case ".vtt":
            return "vtt"
    raise MotetError(f"Cannot tell the subtitle format from {os.fspath(path)!r}. Use .srt or .vtt.")


def render(words: Sequence[WordTime], format: SubtitleFormat) -> str:
    """Return the text of a subtitle file."""
    cues = [cue for sentence in _sentences(words) for cue in _cues(sentence)]
    blocks = ["WEBVTT\n\n"] if format == "vtt" else []
    for number, cue in enumerate(cues, 1):
        start, end = cue[0].start, cue[-1].end + _LINGER_SECONDS
        if number < len(cues):
            end = min(end, cues[number][0].start)
        text = "\n".join(_escape(_join(line), format) for line in _lines(cue))
        blocks.append(f"{number}\n{_clock(start, format)} --> {_clock(end, format)}\n{text}\n\n")
    return "".join(blocks)


def _sentences(words: Sequence[WordTime]) -> Iterator[Sequence[WordTime]]:
    first = 0
    for index, (word, following) in enumerate(pairwise(words), 1):
        text = word.word
        ended = _ENDS_SENTENCE.search(text) and not ends_in_abbreviation(text, len(text))
        if ended or following.start - word.end >= _PAUSE_SECONDS:
            yield words[first:index]
            first = index
    if words:
        yield words[first:]


def _cues(words: Sequence[WordTime]) -> Iterator[Sequence[WordTime]]:
    """Halve a sentence until each part fits on the screen, and is not shown for too long."""
    brief = words[-1].end - words[0].start <= MAX_CUE_SECONDS
    if len(words) == 1 or (brief and all(map(_fits, _lines(words)))):
        yield words
    else:
        for half in _halves(words, _CLAUSE_BONUS_COLUMNS):
            yield from _cues(half)


def _lines(words: Sequence[WordTime]) -> Sequence[Sequence[WordTime]]:
    if len(words) == 1 or _fits(words):
        return [words]
    at_clause = _halves(words, _CLAUSE_BONUS_COLUMNS)
    return at_clause if all(map(_fits, at_clause)) else _halves(words, 0)


def _halves(words: Sequence[WordTime], clause_bonus: int) -> Sequence[Sequence[WordTime]]:
    columns = list(accumulate(map(_columns, _spaced(words))))

    def unevenness(cut: int) -> int:
        bonus = clause_bonus if _ENDS_CLAUSE.search(words[cut - 1].word) else 0
        return abs(2 * columns[cut - 1] - columns[-1]) - bonus

    cut = min(range(1, len(words)), key=unevenness)
    return words[:cut], words[cut:]


def _fits(words: Sequence[WordTime]) -> bool:
    return _columns(_join(words)) <= LINE_COLUMNS


def _columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def _join(words: Sequence[WordTime]) -> str:
    return "".join(_spaced(words))


def _spaced(words: Sequence[WordTime]) -> Iterator[str]:
    """Yield each word, with a space before it unless it touched the previous word in the text."""
    yield words[0].word
    for previous, word in pairwise(words):
        yield f" {word.word}" if previous.ends_run else word.word


def _escape(text: str, format: SubtitleFormat) -> str:
    """Keep a player from taking the text for markup, or for the times of a new cue."""
    if format == "vtt":
        return html.escape(text, quote=False)
    return _SRT_MARKUP.sub("\\g<0>\N{WORD JOINER}", text)  # SRT has no escapes


def _clock(seconds: float, format: SubtitleFormat) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
    return clock.replace(".", ",") if format == "srt" else clock
