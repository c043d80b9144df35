"""Lists the tags that a text may hold, and reads what their attributes ask for."""

import html
import re

import regex

from motet.text.rewriter import Match

LONGEST_PAUSE = 10.0  # seconds

SSML_ELEMENTS = frozenset(
    """
    audio break desc emphasis lang lexicon lookup mark meta metadata p phoneme prosody s say-as
    speak sub token voice w
    """.split()  # noqa: SIM905 (the list is easier to read as words)
)
HTML_STYLES = frozenset({"b", "i", "u", "em", "strong", "code", "kbd", "sup"})
"""These are markup only in pairs, because a text may also speak about `<b>`."""

ELEMENT = regex.compile(
    r"""<(?P<closing>/)?(?P<name>[A-Za-z][\w-]*+)"""
    r"""(?:\s++(?P<key>[\w:-]++)\s*+=\s*+(?|"(?P<value>[^"<]*+)"|'(?P<value>[^'<]*+)'"""
    r"""|(?P<value>[\w.%+-]++)))*+\s*+(?P<empty>/)?>"""
)
XML_DECLARATION = regex.compile(r"<\?xml [^<>]*+>")
BRACKET_PAUSE = regex.compile(r"(?i)\[pause(?:: *| +)(?P<time>(?:\d*\.)?\d+ ?m?s) *\]")

_TIME = re.compile(r"(?i) *((?:\d*\.)?\d+) ?(m?)s? *")
_STRENGTHS = {"none": 0, "x-weak": 0.1, "weak": 0.2, "medium": 0.4, "strong": 0.7, "x-strong": 1.2}
_SPELLING_MODES = ("characters", "spell-out", "verbatim", "digits")


def attributes(element: Match) -> dict[str, str]:
    values = map(html.unescape, element.captures("value"))
    return dict(zip(element.captures("key"), values, strict=True))


def pause_seconds(time: str, strength: str = "medium") -> float:
    """Read a time such as `1.5s` or `500ms`. Without one, SSML's `strength` gives the length."""
    if match := _TIME.fullmatch(time):
        return min(float(match[1]) / (1000 if match[2] else 1), LONGEST_PAUSE)
    return _STRENGTHS.get(strength, _STRENGTHS["medium"])


def asks_for_spelling(element: Match) -> bool:
    if element["name"] == "say-as":
        return attributes(element).get("interpret-as") in _SPELLING_MODES
    return element["name"] == "spell"


def spell_out(text: str) -> str:
    """Spell a text in capitals, because a model would read a small `a` as the article."""
    characters = regex.findall(r"(?=\S)\X", html.unescape(text))
    return " ".join(c.upper() if len(c.upper()) == len(c) else c for c in characters)
