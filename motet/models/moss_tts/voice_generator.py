"""The clean-up that MOSS-VoiceGenerator's processor gives a text and a description."""

import re

_AS_COMMAS = dict.fromkeys(map(ord, "【】《》（）『』「」～"), "，")
_PUNCTUATION_RUN = re.compile(r"[，。！？,.!?;；]+")
_CHINESE = re.compile(r"[\u4e00-\u9fff]")
_AS_PARENTHESES = str.maketrans("[]{}", "()()")


def keep_bracketed_words(text: str) -> str:
    """Turn brackets and braces into parentheses, or the clean-up would delete what is in them."""
    return text.translate(_AS_PARENTHESES)


def clean_text(text: str) -> str:
    return _clean(text, {ord('"'): ""})


def clean_description(description: str) -> str:
    description = _clean(description, {ord("-"): "，", ord("_"): "，"})
    return description.replace(",", "，") if _CHINESE.search(description) else description


def _clean(text: str, replacements: dict[int, str]) -> str:
    text = text.replace("\n", " ")
    for opening, closing in ("[]", "{}"):  # Delete what stands in brackets, and the brackets.
        *closed, rest = text.split(closing)
        kept = (
            part.partition(opening)[0] if opening in part else part + closing for part in closed
        )
        text = "".join(kept) + rest
    text = text.translate(_AS_COMMAS | replacements)
    return _PUNCTUATION_RUN.sub(lambda run: run[0][-1], text).strip()
