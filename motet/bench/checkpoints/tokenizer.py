"""Stands in for Qwen's tokenizer. It is as large, and as compact on the load test's texts."""

import json
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path

import regex

from motet.bench.texts import lines
from motet.models.tokenizer import QWEN2_WORDS, qwen2_document

ASSISTANT = 77_091
END_OF_TEXT, IM_START, IM_END = 151_643, 151_644, 151_645
_CHAT_TOKENS = {END_OF_TEXT: "<|endoftext|>", IM_START: "<|im_start|>", IM_END: "<|im_end|>"}
_TEMPLATE_WORDS = (
    "assistant\nuser\n<user_inst>\nNone\nEnglish\n"
    "- Reference(s):\n- Instruction Tokens Quality Sound Event Ambient Language Text:\n.\n</"
)
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + n) for n, byte in enumerate(b for b in range(0x100) if b not in _PRINTABLE)
}
"""A byte-level vocabulary writes each byte as one printable character."""


def write_tokenizer(folder: Path, special_tokens: Mapping[int, str], whole: bool) -> None:
    """Write a tokenizer with one token for each word of the texts, as Qwen's has for most."""
    merges = _merges([_TEMPLATE_WORDS, *(line.text for line in lines())])
    tokens = dict.fromkeys([*_BYTE_LETTERS.values(), *(m.replace(" ", "") for m in merges)])
    names = dict(enumerate(token for token in tokens if token != "assistant"))
    names[ASSISTANT] = "assistant"
    vocab = {names.get(n, f"<unused{n}>"): n for n in range(END_OF_TEXT)}
    special = {**_CHAT_TOKENS, **special_tokens}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {
        n: {"content": special.get(n, f"<unused{n}>"), "special": True, **flags}
        for n in range(END_OF_TEXT, max(special) + 1)
    }

    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": added,
        "pad_token": special[END_OF_TEXT],
        "eos_token": special[IM_END],
    }
    files = {"tokenizer_config.json": json.dumps(config, indent=1)}
    if whole:
        document = qwen2_document(vocab, merges)
        document["added_tokens"] = [{"id": n, **token} for n, token in added.items()]
        files["tokenizer.json"] = json.dumps(document)
    else:
        files["vocab.json"] = json.dumps(vocab)
        files["merges.txt"] = "".join(f"{merge}\n" for merge in merges)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def _merges(texts: Iterable[str]) -> list[str]:
    """Add merges until each word is one token. A new merge ranks last, so it splits no old word."""
    ranks: dict[tuple[str, str], int] = {}
    for word in dict.fromkeys(w for text in texts for w in regex.findall(QWEN2_WORDS, text)):
        parts = [_BYTE_LETTERS[byte] for byte in word.encode()]
        while pairs := list(pairwise(parts)):
            best = min(pairs, key=lambda pair: ranks.get(pair, len(ranks)))
            ranks.setdefault(best, len(ranks))
            at = pairs.index(best)
            parts[at : at + 2] = ["".join(best)]
    return [" ".join(pair) for pair in ranks]
