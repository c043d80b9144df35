"""A stand-in for Qwen's tokenizer: as large, and as terse on the load test's texts."""

import json
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from motet.bench.texts import lines
from motet.models.qwen3_tts.tokenizer import PIECES

ASSISTANT = 77_091
END_OF_TEXT, IM_START, IM_END = 151_643, 151_644, 151_645
_CHAT_TOKENS = {END_OF_TEXT: "<|endoftext|>", IM_START: "<|im_start|>", IM_END: "<|im_end|>"}
_TEMPLATE_WORDS = (
    "assistant\nuser\n<user_inst>\nNone\nEnglish\n"
    "- Reference(s):\n- Instruction Tokens Quality Sound Event Ambient Language Text:\n.\n</"
)


def write_tokenizer(folder: Path, special_tokens: Mapping[int, str], whole: bool) -> None:
    """Each word of the texts is one token, as a common English word is in the real vocabulary."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        [_TEMPLATE_WORDS, *(line.text for line in lines())],
        trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False),
    )

    document = json.loads(tokenizer.to_str())
    model = document["model"]
    names = {index: token for token, index in model["vocab"].items() if token != "assistant"}
    names[ASSISTANT] = "assistant"
    model["vocab"] = {names.get(n, f"<unused{n}>"): n for n in range(END_OF_TEXT)}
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
        document["added_tokens"] = [{"id": n, **token} for n, token in added.items()]
        files["tokenizer.json"] = json.dumps(document)
    else:
        files["vocab.json"] = json.dumps(model["vocab"])
        files["merges.txt"] = "".join(f"{left} {right}\n" for left, right in model["merges"])
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
