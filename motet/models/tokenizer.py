"""A checkpoint's text tokenizer, read so that whatever a user types stays text."""

import json
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from motet.errors import StartupError
from motet.models.source import existing, read_json

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Matches the pieces into which a Qwen2 tokenizer cuts a text before it merges bytes."""


class TextTokenizer:
    """Turns text into ids, and never recognises a special token in that text.

    A family inserts special tokens itself, by the ids in `added`.
    """

    def __init__(self, document: dict[str, Any], folder: Path) -> None:
        """`document` has the format of `tokenizer.json`, which every release of the library reads.

        The Python classes that build a tokenizer differ between releases, so they are not used.
        """
        try:
            self.added: dict[str, int] = {t["content"]: t["id"] for t in document["added_tokens"]}
            plain = {key: document[key] for key in ("normalizer", "pre_tokenizer", "model")}
            tokenizer: Any = Tokenizer.from_str(json.dumps({"version": "1.0", **plain}))
            # From tokenizers 1.0 on, only a compiled tokenizer can encode.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises nothing narrower.
            raise _unreadable(folder, error) from error

    @classmethod
    def from_tokenizer_json(cls, folder: Path) -> Self:
        return cls(read_json(folder / "tokenizer.json"), folder)

    @classmethod
    def from_qwen2_files(cls, folder: Path) -> Self:
        """Read `vocab.json` and `merges.txt`."""
        try:
            lines = existing(folder / "merges.txt").read_text(encoding="utf-8").splitlines()
        except (OSError, ValueError) as error:
            raise _unreadable(folder, error) from error
        merges = [line for line in lines if not line.startswith("#version")]
        return cls(qwen2_document(read_json(folder / "vocab.json"), merges), folder)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)


def qwen2_document(vocab: dict[str, int], merges: list[str]) -> dict[str, Any]:
    """Describe Qwen2's byte-level BPE in the format of `tokenizer.json`."""
    words = {"pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    as_bytes = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Split", **words}, {"type": "ByteLevel", **as_bytes}],
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "decoder": {"type": "ByteLevel", **as_bytes},
    }


def _unreadable(folder: Path, error: Exception) -> StartupError:
    return StartupError(f"Cannot read the tokenizer in {folder}: {error}. Download it again.")
