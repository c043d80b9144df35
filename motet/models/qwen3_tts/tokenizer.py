"""Qwen2's byte-level BPE, from `vocab.json` and `merges.txt`."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from motet.errors import StartupError
from motet.models.source import existing

PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load(folder: Path) -> Tokenizer:
    """It knows no added token, so the spelling of one in a user's text stays text."""
    files = [str(existing(folder / name)) for name in ("vocab.json", "merges.txt")]
    try:
        tokenizer = Tokenizer(models.BPE.from_file(*files))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"Cannot read the tokenizer in {folder}: {error}.") from error
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer
