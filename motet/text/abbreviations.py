"""Recognises the full stops that belong to a word, and do not end a sentence.

The language is often unknown, so one list serves them all, and it leaves out whatever is also an
ordinary word ("no", "sat", "art").
"""

from enum import Enum, auto

import regex

# These stand before a name, a number or an example, so they never end a sentence.
_LEADING_WORDS = """
    mr mrs ms mx dr prof mt messrs rev hon capt col lt sgt cpl gov sen pres supt
    vs cf approx vol vols pp ch eq figs e.g i.e n° nº
    bzw ca nr hr fr frl ggf evtl vgl inkl zzgl bspw abs dipl ing z.b d.h
    mme mmes mlle av bd sra srta dra lic avda pág núm dott avv exmo
    dhr mevr bijv ul np tzn tzv např napr skt f.eks bl.a ул им пр см стр проф
"""
_OTHER_WORDS = """
    sr jr st ft etc dept inc ltd co corp bros ave blvd rd al
    jan feb apr jun jul aug sep sept oct nov dec tue tues thu thur thurs fri
    usw str mio mrd mm ud uds vd vds ecc atd osv vb др тыс млн млрд руб
"""
_LEADING = frozenset(_LEADING_WORDS.split())
_OTHER = frozenset(_OTHER_WORDS.split())
_LEADING_IF_CAPITALISED = frozenset({"Fig", "Gen", "Maj", "Rep", "Sig"})

_LAST_WORD = regex.compile(r"(?r)[\p{LC}\p{M}\d'’.°º]{0,40}")
_INITIALS = regex.compile(r"\p{LC}\p{M}*|\d*(\p{LC}{1,2}\.)+\p{LC}")  # J., 9a.m., Ph.D.
_ITEM_NUMBER = regex.compile(r"(?r)(?:^|[\n:•⁃])\s*\d{1,3}")


class Abbreviation(Enum):
    LEADING = auto()
    """It needs the word after it: `Dr.`, `e.g.` or the number of a list's item."""
    OTHER = auto()
    """It may also end its sentence: `etc.`, `U.S.` or an initial."""


def word_before(text: str, end: int) -> str:
    last = _LAST_WORD.match(text, 0, end)
    assert last
    return last[0].lstrip("'’.")


def find_abbreviation(text: str, stop: int) -> Abbreviation | None:
    """Tell whether the full stop at `text[stop]` belongs to an abbreviation, and to which kind."""
    word = word_before(text, stop)
    if word.lower() in _LEADING or word in _LEADING_IF_CAPITALISED:
        return Abbreviation.LEADING
    if word.isdigit():
        return Abbreviation.LEADING if _is_item_number(text, stop) else None
    if len(word) == 1 and text[:stop].lstrip() == word:
        return Abbreviation.LEADING  # the letter of a list's item
    if word.lower() in _OTHER or _INITIALS.fullmatch(word):
        return Abbreviation.OTHER
    return None


def ends_in_abbreviation(text: str, end: int) -> bool:
    """Return whether `text[:end]` ends in an abbreviation, an initial or a list item's number."""
    return text[end - 1] == "." and find_abbreviation(text, end - 1) is not None


def _is_item_number(text: str, stop: int) -> bool:
    """Recognise an item's number. After a colon only 1 is one, so `Total: 12.` ends a sentence."""
    item = _ITEM_NUMBER.match(text, 0, stop)
    return bool(item and (not item[0].startswith(":") or item[0] == ": 1"))
