"""Decides whether a stop ends a sentence.

Most stops are decided by the white space after them, so the sentence can be spoken at once. Only
an ambiguous stop waits for the next word: after a closing quote, an ellipsis, an abbreviation, or
a number that may be an ordinal.
"""

import regex

from motet.text.abbreviations import Abbreviation, find_abbreviation, word_before
from motet.text.rewriter import UndecidedError
from motet.text.spoken import UNSPACED

STOPS = r"\p{Sentence_Terminal}…"
"""The marks that can end a sentence, for a character class."""
CLOSERS = r"[\p{Pe}\p{Quotation_Mark}*_]{0,8}+"

ORDINALS_WITH_A_STOP = frozenset(
    {"czech", "danish", "finnish", "german", "hungarian", "norwegian", "polish", "turkish"}
)

_ORDINAL_CONTEXT = 80  # characters before a number that may show its language
_WIDE_STOPS = "。！？｡︒﹖﹗"
_WIDE_POINTS = "．﹒"
"""These are also decimal points."""
_MARKS = regex.compile(rf"(?P<stops>[{STOPS}]++)(?P<closers>{CLOSERS})")
_UNSPACED_MARKS = regex.compile(rf"[{STOPS}]++[\p{{Pe}}\p{{Pf}}\"]*+")
_QUOTES = regex.compile(r'[「『“‘（《【«」』”’）》】»"\n]')
_CJK = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]")
_EMOJI = regex.compile(r"(?![©®™])\p{Extended_Pictographic}")
_NEXT_WORD = regex.compile(r"[^\S\n]*+(?:[—–][^\S\n]*+)?(?P<word>[\p{L}\p{M}]*+)")
_FRENCH_CLOSER = regex.compile(r"[^\S\n]*+(»?)")
_SPACED_ELLIPSIS = regex.compile(r"(?r)(?<!\.)(?<!\. )\.(?: \.){2}")
_LIST_START = regex.compile(r"\s*(?:[^\n:]{0,80}+: (?=1))?(\d{1,2})\. ")
_NAMES_WITH_A_MARK = frozenset({"Yahoo!", "Jeopardy!", "Wham!"})

# Words that are written with a capital only at the start of a sentence.
_OPENING_WORDS = """
    A After All Also An And Any Are As At Be Because Before But By Can Could Did Do Does Don Each
    Every For From Had Has Have He Her Here His How However I If In Is It Its Let My Next No Nobody
    Not Now On Or Our Please She Should So Some Thank Thanks That The Their Then There These They
    This Those To Was We Were What When Where Which While Who Why With Would Yes You Your
    Aber Am Bitte Da Danach Dann Das Der Die Du Ein Eine Er Es Ich Ihr Im Sie Und Wie Wir
    Det Den Han Hun Hva Hvad Hvor Jeg Vi Je Ale Pak Ama Ben Biz Bu Sonra
    El La Los Las Le Les Il Elle Nous Он Она Они Это Мы Я Но
"""
_OPENERS = frozenset(_OPENING_WORDS.split())
# These words are English, and not words of a language that writes an ordinal with a full stop.
_ENGLISH = regex.compile(
    r"\b(?:I am|(?i:the|and|are|it|is|you|your|we|she|they|this|that|with|has|were|of))\b"
)
_BEFORE_ORDINAL = regex.compile(
    r"(?ri)\b(?:[aiu]m|[vz][ou]m|zur|beim|ins|ab|bis|seit|d(?:e[mnrs]|ie|as)|(?:[dkms]?ein|ihr"
    r"|unser|jed|dies)(?:e[mnrs]?)?) \d+"
)
_ORDINAL_EVIDENCE = regex.compile(
    r"[äöüßåæøčěřšůžğışİąęłő]|\b(?:Januar|Februar|April|Mai|Ju[nl]i|August|(?:Sept|Nov|Dez)ember"
    r"|Oktober|Ocak|Mart|Nisan|Haziran|Temmuz|Ekim)\b"
)


class SentenceEnds:
    """Judges the stops in `text`, which starts where the last segment ended.

    The methods raise `UndecidedError` if the answer depends on text that may still follow.
    """

    def __init__(self, text: str, complete: bool, open_quote: str, language: str | None) -> None:
        self._text = text
        self._complete = complete
        self._open_quote = open_quote
        self._language = language

    def after(self, stop: int) -> int | None:
        """Return where the sentence ends, if it ends with the stop at `text[stop]`."""
        char = self._text[stop]
        if char in _WIDE_POINTS and not _CJK.match(self._text[stop - 1 : stop]):
            is_item_number = self._text[:stop].strip().isdigit()
            after = self._peek(stop + 1)
            if is_item_number or (after.isalnum() and not _CJK.match(after)):
                return None
        if char in _WIDE_STOPS + _WIDE_POINTS:
            return self._after_wide_stop(stop)
        if char.isascii() or char in "…\u2024":
            return self._after_spaced_stop(stop)
        return self._end_of_marks(stop)  # Other scripts' stops have no second use.

    def _after_wide_stop(self, stop: int) -> int | None:
        if not open_quote(self._text[:stop], self._open_quote):
            return stop + 1
        end = self._end_of_marks(stop)
        is_quoted = self._text[end - 1] in "」』" and self._peek(end) in ("と", "っ")
        return None if is_quoted else end  # 「はい。」と言った is one sentence.

    def _end_of_marks(self, stop: int) -> int:
        marks = _UNSPACED_MARKS.match(self._text, stop)
        assert marks
        self._peek(marks.end())
        return marks.end()

    def _after_spaced_stop(self, stop: int) -> int | None:
        text = self._text
        marks = _MARKS.match(text, stop)
        assert marks
        end, before = marks.end(), text[stop - 1 : stop]
        after = self._peek(end)
        if not after.isspace():
            between_cjk = marks[0].strip("!?") == "" and _CJK.match(before) and _CJK.match(after)
            return end if between_cjk or _EMOJI.match(after) else None
        if marks["closers"]:
            is_omission = before in ("[", "(")  # [...]
            is_item_number = before.isdigit() and marks[0] == ".)" and "(" not in text[:stop]
            return None if is_omission or is_item_number else self._unless_continued(end)
        if "«" in text or self._open_quote == "«":
            closer = _FRENCH_CLOSER.match(text, end)
            if closer and open_quote(text[:stop], self._open_quote) == "«":
                self._peek(closer.end())
                end = closer.end() if closer[1] else end
                return self._unless_continued(end) if closer[1] else end
        if marks[0] == "." and before != " ":
            return end if self._full_stop_ends(stop) else None
        if marks[0] == "." and _SPACED_ELLIPSIS.match(text, 0, end):
            return None  # With a fourth dot, it would also end the sentence.
        is_name = marks[0] == "!" and word_before(text, stop) + "!" in _NAMES_WITH_A_MARK
        return self._unless_continued(end) if is_name or marks[0][-1] in ".…" else end

    def _unless_continued(self, end: int) -> int | None:
        """End the sentence unless a small letter follows, as in `"Is it far?" asked the boy`."""
        first = self._peek(self._next_word(end).start("word"))
        return None if first.islower() or first in (".", ",", ";") else end

    def _full_stop_ends(self, stop: int) -> bool:
        abbreviation = find_abbreviation(self._text, stop)
        if abbreviation is Abbreviation.LEADING:
            return False
        if abbreviation is Abbreviation.OTHER:
            return self._whole_next_word(stop + 1) in _OPENERS
        word = word_before(self._text, stop)
        return not (word.isdigit() and len(word) <= 3 and self._is_ordinal(stop, int(word)))

    def _is_ordinal(self, stop: int, number: int) -> bool:
        sentence = self._text[max(0, stop - _ORDINAL_CONTEXT) : stop]
        if (first := _LIST_START.match(self._text, 0, stop)) and int(first[1]) + 1 == number:
            return self._whole_next_word(stop + 1) != ""  # 1. Mix 2. Bake
        if not sentence[-len(str(number)) - 1 :][:1].isspace():
            return False  # the end of a price, a time or a range
        if self._language not in ORDINALS_WITH_A_STOP and (
            self._language or _ENGLISH.search(sentence)
        ):
            return False
        first_char = self._peek(self._next_word(stop + 1).start("word"))
        if not first_char.isupper():
            return first_char.isalnum()
        if (word := self._whole_next_word(stop + 1)) in _OPENERS:
            return False
        return bool(
            self._language
            or _BEFORE_ORDINAL.match(sentence)
            or _ORDINAL_EVIDENCE.search(f"{sentence} {word}")
        )

    def _next_word(self, start: int) -> "regex.Match[str]":
        match = _NEXT_WORD.match(self._text, start)
        assert match
        return match

    def _whole_next_word(self, start: int) -> str:
        """Return the next word if it has a capital and is not an initial, or else nothing."""
        match = self._next_word(start)
        if not self._peek(match.start("word")).isupper():
            return ""
        is_initial = self._peek(match.end()) == "." and len(match["word"]) == 1
        return "" if is_initial else match["word"]

    def _peek(self, index: int) -> str:
        if index >= len(self._text) and not self._complete:
            raise UndecidedError
        return self._text[index : index + 1]


def open_quote(text: str, open_before: str) -> str:
    """Return the quotation mark or bracket that is open at the end of the text, if any."""
    mark_open = open_before
    for mark in _QUOTES.findall(text):
        opens = mark_open != '"' if mark == '"' else mark in "「『“‘（《【«"
        mark_open = mark if opens else mark_open if mark == "’" and mark_open != "‘" else ""
    return mark_open
