"""Maps the names and codes of languages to the names that a model knows."""

from motet.errors import invalid

_NAMES = {
    "ar": "arabic",
    "cmn": "chinese",
    "cs": "czech",
    "da": "danish",
    "de": "german",
    "el": "greek",
    "en": "english",
    "es": "spanish",
    "fa": "persian",
    "farsi": "persian",
    "fi": "finnish",
    "fil": "tagalog",
    "fr": "french",
    "he": "hebrew",
    "hi": "hindi",
    "hu": "hungarian",
    "it": "italian",
    "ja": "japanese",
    "ko": "korean",
    "mk": "macedonian",
    "ms": "malay",
    "nl": "dutch",
    "persian (farsi)": "persian",
    "pl": "polish",
    "pt": "portuguese",
    "ro": "romanian",
    "ru": "russian",
    "sv": "swedish",
    "sw": "swahili",
    "th": "thai",
    "tl": "tagalog",
    "tr": "turkish",
    "vi": "vietnamese",
    "yue": "cantonese",
    "zh": "chinese",
}


def find_language(spelling: str, languages: tuple[str, ...]) -> str:
    """Return the one of a model's `languages` that `English`, `en` or `en-US` means."""
    name = spelling.strip().lower()
    if name not in languages:
        name = _NAMES.get(name.replace("_", "-").partition("-")[0], name)
    if name not in languages:
        raise invalid("language", f"this model speaks {', '.join(['auto', *sorted(languages)])}")
    return name


def code_of(language: str) -> str:
    """Return the shortest code of one of a model's languages. A dialect has only its name."""
    return min(
        (code for code, name in _NAMES.items() if name == language), key=len, default=language
    )
