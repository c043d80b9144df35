"""Chooses what a newly designed speaker says. The audio is kept as the voice's clip."""

from motet.errors import RequestError, invalid
from motet.models.prompt import Capabilities
from motet.speech.request import SpeechRequest
from motet.text.languages import find_language

MAX_TEXT = 300
"""The most characters in a text of the caller's own. A clip may last 30 s."""

# A clone keeps the accent of its clip, so the clip is in the voice's own language.
_TEXTS = {
    "english": "Good morning. I walked along the river today, and the whole town was still asleep.",
    "chinese": "早上好。今天我沿着河边散步，整个小镇都还在睡梦之中。",
    "french": "Bonjour. Ce matin, j'ai marché le long de la rivière, et la ville dormait encore.",
    "german": "Guten Morgen. Heute bin ich am Fluss entlanggegangen, und die Stadt schlief noch.",
    "italian": "Buongiorno. Oggi ho camminato lungo il fiume, e tutta la città dormiva ancora.",
    "japanese": "おはようございます。今日は川沿いを歩きましたが、町はまだ眠っていました。",
    "korean": "좋은 아침입니다. 오늘 강가를 걸었는데, 온 마을이 아직 잠들어 있었어요.",
    "portuguese": "Bom dia. Hoje caminhei ao longo do rio, e a cidade inteira ainda dormia.",
    "russian": "Доброе утро. Сегодня на реке было тихо, и весь город ещё крепко спал.",
    "spanish": "Buenos días. Hoy caminé a lo largo del río, y todo el pueblo seguía dormido.",
}


def specimen_request(
    description: str, text: str | None, language: str | None, capabilities: Capabilities
) -> SpeechRequest:
    """Build the request that makes the clip. Without a `text`, a stock one is spoken."""
    if text and len(text) > MAX_TEXT:
        raise invalid("ref_text", f"shorten a designed voice's text to {MAX_TEXT} characters")
    stock = _known(language, tuple(_TEXTS)) or "english"
    return SpeechRequest.parse(
        {
            "input": text or _TEXTS[stock],
            "instructions": description,
            "language": _known(language, capabilities.languages),
            "response_format": "wav",
            "text_format": "plain",
        }
    )


def _known(spelling: str | None, languages: tuple[str, ...]) -> str | None:
    try:
        return find_language(spelling, languages) if spelling else None
    except RequestError:
        return None
