"""The clean-up that MOSS-TTS's own processor gives every text, in time linear in its length.

It expands no numbers, and it writes Chinese punctuation into any language, as the model expects.

Some patterns end in a second branch that only steps over text. It is there for speed: when the
first branch fails at the start of a run, it would fail at each later position in the run too, and
would scan the rest of the run each time.
"""

import re
import unicodedata

# While punctuation is rewritten, a URL or the like is one private-use character: a shield.
# None can come from the caller, since `_visible` drops them.
FIRST_SHIELD = 0xF0000
SHIELD = "\U000f0000-\U0010ffff"

CJK = "\u3400-\u4dbf\u4e00-\u9fff\u3040-\u30ff"
ALNUM = "A-Za-z0-9"
WORD = f"{ALNUM}_{SHIELD}"
PATH = rf"{WORD}./+:\-"
STOPS = "。！？!?；;"
DASHES = "[—–―-]{2,}"
GAP = r"(?<!\s)\s++"
HOLDS_LETTER = f"(?=[{PATH}]*?[A-Za-z{SHIELD}])"
SENTENCE_START = rf"(^|[{STOPS}]\s*+)"

LINK = re.compile(r"\[([^\[\]]++)\]\((?:(https?://[^)\s]++)\)|https?://[^)\s]*(?=\[))")
LINE_MARKS = re.compile(r"(?:#{1,6}\s+)?(?:>\s+)?(?:[-*+]\s+)?(?:\d+[.)]\s+)?")
FRAGILE = [  # group 1 is shielded
    re.compile(pattern)
    for pattern in (
        r"(https?://[^\s，。！？；、）】》〉」』]+)",
        rf"(?<![\w{SHIELD}.+-])"  # an e-mail address
        rf"(?:([{WORD}.%+-]++@[{ALNUM}.-]+\.[A-Za-z]{{2,}}+)(?![\w{SHIELD}.-])|[{WORD}.%+-]+)",
        rf"(?<![{WORD}])(@[{WORD}]{{1,32}})",
        rf"(?<![{WORD}])([ur]/[{WORD}]+)",
        rf"(?<![{WORD}])(#[^\s#]+)",
        rf"(?<![{WORD}])\.(?![._-]*+[{WORD}])[._-]*|(?<![{WORD}])(\.[{WORD}.-]+)",  # .env
        rf"(?<![{WORD}])(?=[{ALNUM}])"  # v2.3.1, src/main.py
        rf"(?:{HOLDS_LETTER}(?![{ALNUM}]++(?![{PATH}]))([{PATH}]*[{ALNUM}])(?![{WORD}])|[{PATH}]+)",
    )
]
ASIDE = re.compile(rf"{SENTENCE_START}[【〖『「](?:([^】〗』」]++)[】〗』」]\s*|[^】〗』」]*)")
TITLE = re.compile(
    rf"{SENTENCE_START}《(?:([^》]++)》(?=\s*+(?:[{SHIELD}{STOPS}，,]|{DASHES}|$))|[^》]*)"
)

Rules = list[tuple[re.Pattern[str], str]]


def _rules(*pairs: tuple[str, str]) -> Rules:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


SPACING = _rules(
    (r"[ \t]+", " "),
    (rf"(?<=[{CJK}])\s++(?=[{CJK}\d])|(?<=\d)\s++(?=[{CJK}])", ""),
    (rf"(?<=[{CJK}])(?=[{ALNUM}{SHIELD}]){HOLDS_LETTER}", " "),
    (rf"(?<![{PATH}]){HOLDS_LETTER}[{PATH}]++(?=[{CJK}])", r"\g<0> "),
    (rf"{GAP}(?=[，。！？；：、”’」』】）》,.;!?])|(?<=[（【「『《“‘，。！？；：、])\s+", ""),
)
ARROW = r"(?:<[-=]+>?|(?<![-=])[-=]++>|[→←↔⇒⇐⇔⟶⟵⟷⟹⟸⟺↦↤↪↩])\s*"
ARROWS = _rules((rf"(?:{GAP})?{ARROW}", "，"))
ARROWS_BUT_NOT_COMPARISONS = _rules((rf"(?:{GAP})?(?!<=(?![=>])){ARROW}", "，"))
PUNCTUATION = _rules(
    (rf"(?:{GAP})?{DASHES}\s*", "。"),
    (r"\.{3,}|…{2,}", "。"),
    (r"[。．]{2,}", "。"),
    (r"[，,]{2,}", "，"),
    (r"[!！]{2,}", "！"),
    (r"[?？]{2,}", "？"),
    (r"[!！?？]{2,}", "？！"),
)


def tidy(text: str, markup_free: bool = False) -> str:
    """The official processor takes the `1989.` that opens a line for a list's number, and `<=` for
    an arrow, and drops both. In text that is `markup_free`, they are kept.
    """
    text, shielded = _shield(_one_line(_visible(text), markup_free))
    text = _apply(SPACING, text)
    for _ in range(2):  # the second frees an aside that follows another
        text = ASIDE.sub(lambda m: f"{m[1]}{m[2]}。" if m[2] else m[0], text)
    text = TITLE.sub(lambda m: m[1] + m[2] if m[2] else m[0], text)
    arrows = ARROWS_BUT_NOT_COMPARISONS if markup_free else ARROWS
    return _apply(arrows + PUNCTUATION + SPACING, text).translate(shielded)


def _visible(text: str) -> str:
    text = text.replace("\r", "\n").replace("\u3000", " ")
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c)[0] != "C")


def _one_line(markdown: str, markup_free: bool) -> str:
    text = LINK.sub(lambda m: f"{m[1]} {m[2]}" if m[2] else m[0], markdown)
    lines = filter(None, map(str.strip, text.splitlines()))
    return "。".join(line if markup_free else LINE_MARKS.sub("", line, count=1) for line in lines)


def _shield(text: str) -> tuple[str, dict[int, str]]:
    """The text with shields in it, and the table for `str.translate` that takes them off."""
    shielded: dict[int, str] = {}

    def cover(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        shield = FIRST_SHIELD + len(shielded)
        shielded[shield] = match[1].translate(shielded)  # it may hold earlier shields
        return chr(shield)

    for pattern in FRAGILE:
        text = pattern.sub(cover, text)
    return text, shielded


def _apply(rules: Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text.strip()
