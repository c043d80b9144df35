"""Full stops that end no sentence.

The language is often unknown, so one list serves them all, and it leaves out whatever is also an
ordinary word ("no", "sat", "art").
"""

import regex

_ENGLISH = """
    mr mrs ms mx dr prof sr jr st mt ft messrs rev hon capt col lt sgt cpl gov sen pres supt
    vs etc cf approx dept inc ltd co corp bros ave blvd rd vol vols pp ch eq figs al
    jan feb apr jun jul aug sep sept oct nov dec tue tues thu thur thurs fri
"""
_GERMAN = "bzw usw ca nr hr fr frl str ggf evtl vgl inkl zzgl bspw mio mrd abs dipl ing"
_ROMANCE = "mme mmes mlle mm av bd sra srta dra ud uds vd vds lic avda pág núm dott avv ecc exmo"
_OTHERS = "dhr mevr bijv ul np tzn ул им др пр см стр тыс млн млрд руб проф"
_WORDS = frozenset(f"{_ENGLISH} {_GERMAN} {_ROMANCE} {_OTHERS}".split())
_CAPITALISED = frozenset({"Fig", "Gen", "Maj", "Rep", "Sig"})

_LAST_WORD = regex.compile(r"(?r)[\p{LC}\p{M}\d'’.]*")
_INITIALS = regex.compile(r"\p{LC}|\d*(\p{LC}{1,2}\.)+\p{LC}")  # J., 9a.m., Ph.D.
_ITEM_NUMBER = regex.compile(r"(?r)(^|\n)\s*\d{1,2}")


def ends_in_abbreviation(text: str, end: int) -> bool:
    """Whether `text[:end]` ends in an abbreviation, an initial or the number of a list item."""
    if text[end - 1] != ".":
        return False
    last = _LAST_WORD.match(text, 0, end - 1)
    assert last
    word = last.group().lstrip("'’.")
    return bool(
        word.lower() in _WORDS
        or word in _CAPITALISED
        or _INITIALS.fullmatch(word)
        or _ITEM_NUMBER.match(text, 0, end - 1)
    )
