"""The text of a MOSS-TTSD prompt, in the normal form that the model's authors advise."""

import re
from collections.abc import Iterable, Sequence

from motet.models.prompt import MOST_SPEAKERS, SPEAKER_TAG

_BARE_NUMBER = re.compile(r"\[(\d+)\]")
_DELETED = dict.fromkeys(map(ord, '【】《》（）『』「」"-_“”～~‘’'))
_CHINESE_LAUGH = re.compile("哈{2,}")
_LAUGH = re.compile(r"\bha(?:\s*ha)+\b", re.IGNORECASE)
_LIKE_A_COMMA = re.compile(r"\.\.\.|[⸺―—…；：、]")
_PUNCTUATION_RUN = re.compile(r"[，。？！,.?!]+")
_FINAL_STOPS = {"，": "。", ",": "."}
_MEANINGFUL_MARKS = (
    (re.compile(r"(?<=\w)’(?=\w)"), "'"),
    (re.compile(r"(?<=\d)[-~～](?=\d)"), "\N{EN DASH}"),
    (re.compile(r"(?<![\w-])-(?=\d)"), "\N{MINUS SIGN}"),
    (re.compile(r"(?<=\d):(?=\d)"), "\N{RATIO}"),
    (re.compile(r"(?<=[^\W_])[-_]++(?=[^\W_])"), " "),
)


def protect_meaning(text: str) -> str:
    """Respell the marks that `normalise` must not change.

    It would turn `3-5` into 35, `-5` into 5, `3:30` into 3,30 and `re-sign` into `resign`.
    """
    for mark, spelling in _MEANINGFUL_MARKS:
        text = mark.sub(spelling, text)
    return text


def restore_colons(text: str) -> str:
    """After `normalise`, put back the colons that `protect_meaning` has hidden from it."""
    return text.replace("\N{RATIO}", ":")


def whole_text(transcripts: Sequence[str], text: str) -> str:
    """Put each speaker's transcript before the text. Words before any tag are those of `[S1]`."""
    text = normalise(text)
    if not SPEAKER_TAG.match(text):
        text = _join(_split("[S1]" + text))
    if not transcripts:
        return text
    tagged = (f"[S{number}]{words.strip()}" for number, words in enumerate(transcripts, 1))
    return normalise(_join(_split("".join(tagged) + text)))


def highest_speaker(text: str) -> int:
    return max((n for n in range(1, MOST_SPEAKERS + 1) if f"[S{n}]" in text), default=1)


def normalise(text: str) -> str:
    text = _BARE_NUMBER.sub(r"[S\1]", text).replace("\n", " ")
    return _join((tag, _normalise_words(words)) for tag, words in _split(text))


def _split(text: str) -> list[tuple[str, str]]:
    """Pair each tag with the words after it. The words before the first tag have an empty one."""
    tags = ["", *SPEAKER_TAG.findall(text)]
    return list(zip(tags, map(str.strip, SPEAKER_TAG.split(text)), strict=True))


def _join(pieces: Iterable[tuple[str, str]]) -> str:
    """Join tags and words, and leave out each tag that repeats the one before."""
    parts, speaker = [], ""
    for tag, words in pieces:
        parts.append(words if tag == speaker else tag + words)
        speaker = tag
    return "".join(parts)


def _normalise_words(words: str) -> str:
    words = _CHINESE_LAUGH.sub("[笑]", words.translate(_DELETED))
    words = _LIKE_A_COMMA.sub("，", _LAUGH.sub("[laugh]", words))
    words = words.replace(";", ",").replace(":", ",").strip()
    words = _PUNCTUATION_RUN.sub(lambda run: run[0][0], words)
    if len(words) < 2:
        return words
    return words[:-1].replace("。", "，") + _FINAL_STOPS.get(words[-1], words[-1])
