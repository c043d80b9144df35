"""A checkpoint's tokenizer.json, read so that whatever a user types stays text."""

from pathlib import Path

from tokenizers import Tokenizer

from motet.errors import StartupError
from motet.models.source import existing


class TextTokenizer:
    """It recognises no added token in a text. A family inserts those by their ids, in `added`."""

    def __init__(self, folder: Path) -> None:
        path = existing(folder / "tokenizer.json")
        try:
            whole = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Cannot read {path}: {error}. Download it again.") from error
        self.added: dict[str, int] = {
            token.content: index for index, token in whole.get_added_tokens_decoder().items()
        }
        self._plain = Tokenizer(whole.model)
        self._plain.normalizer, self._plain.pre_tokenizer = whole.normalizer, whole.pre_tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self._plain.encode(text).ids)
