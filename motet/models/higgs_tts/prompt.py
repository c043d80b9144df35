"""Higgs's prompt. A row holds either a text id, or a code for each codebook.

<|tts|> [<|ref_text|> transcript] [<|ref_audio|> delayed codes] <|text|> text <|audio|>
"""

import re
from collections.abc import Iterable

import numpy as np

from motet.errors import StartupError
from motet.models.higgs_tts.config import HOP, SAMPLE_RATE, Config, clip_frames
from motet.models.layers.delay_prompt import delayed
from motet.models.prompt import (
    NONE,
    Capabilities,
    EncodedClip,
    Ids,
    Prompt,
    Prompter,
    Sampling,
    SamplingParams,
    Script,
)
from motet.models.source import Source
from motet.models.tokenizer import TextTokenizer

NOTICE = (
    "Higgs Audio v3's weights are licensed for research and non-commercial use only. Production "
    "use, or hosting them for others, needs a licence from Boson AI: see the model's LICENSE."
)


def _tags(category: str, values: str) -> list[str]:
    return [f"<|{category}:{value}|>" for value in values.split()]


PAUSE_SECONDS = {"<|prosody:pause|>": 0.7, "<|prosody:long_pause|>": 1.5}  # at their longest
LASTING_TAGS = (
    *_tags("emotion", "elation amusement enthusiasm determination pride contentment affection"),
    *_tags("emotion", "relief contemplation confusion surprise awe longing arousal anger fear"),
    *_tags("emotion", "disgust bitterness sadness shame helplessness"),
    *_tags("style", "singing shouting whispering"),
    *_tags("prosody", "speed_very_slow speed_slow speed_fast speed_very_fast pitch_low pitch_high"),
    *_tags("prosody", "expressive_high expressive_low"),
)
TAGS = (
    *LASTING_TAGS,
    *PAUSE_SECONDS,
    *_tags("sfx", "cough laughter crying screaming burping humming sigh sniff sneeze"),
)


class HiggsPrompter(Prompter):
    def __init__(self, config: Config, tokenizer: TextTokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._ids = tokenizer.added
        for marker in ("<|tts|>", "<|ref_audio|>", "<|text|>", "<|audio|>"):
            if marker not in self._ids:
                raise StartupError(f"The checkpoint's tokenizer.json lacks the token {marker}.")
        transcript = {"ref_text"} if "<|ref_text|>" in self._ids else set()
        self.capabilities = Capabilities(
            family="higgs-tts",
            sample_rate=SAMPLE_RATE,
            hop=HOP,
            context=config.context,
            sampling=Sampling(
                SamplingParams(temperature=0.8, top_k=30, top_p=0.8), SamplingParams()
            ),
            supports=frozenset({"ref_audio", "repetition_penalty", *transcript}),
            extra_steps=config.codebooks - 1,
            delay_steps=config.codebooks - 1,
            tags=self._any_of(TAGS),
            lasting_tags=self._any_of(LASTING_TAGS),
            notice=NOTICE,
        )

    def prompt(self, script: Script) -> Prompt:
        ids, config = self._ids, self._config
        parts = [self._text_rows(ids["<|tts|>"])]
        if script.clip:
            if script.ref_text and "ref_text" in self.capabilities.supports:
                parts.append(self._text_rows(ids["<|ref_text|>"], *self._encode(script.ref_text)))
            parts.append(self._text_rows(ids["<|ref_audio|>"]))
            rows = delayed(script.clip.codes, before=config.begin, after=config.end)
            parts.append(np.pad(rows, ((0, 0), (1, 0)), constant_values=NONE))
        parts.append(self._text_rows(ids["<|text|>"], *self._encode(script.text), ids["<|audio|>"]))
        return Prompt(np.concatenate(parts))

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def blank_clip(self, samples: int) -> EncodedClip:
        return EncodedClip(np.zeros((clip_frames(samples), self._config.codebooks), np.int32))

    def pause_seconds(self, text: str) -> float:
        return sum(seconds * text.count(tag) for tag, seconds in PAUSE_SECONDS.items())

    def _any_of(self, tags: Iterable[str]) -> re.Pattern[str] | None:
        known = [re.escape(tag) for tag in tags if tag in self._ids]
        return re.compile("|".join(known)) if known else None

    def _encode(self, text: str) -> list[int]:
        plain, ids, start = self._tokenizer.encode, [], 0
        for tag in self.capabilities.tags.finditer(text) if self.capabilities.tags else ():
            ids += [*plain(text[start : tag.start()]), self._ids[tag[0]]]
            start = tag.end()
        return ids + plain(text[start:])

    def _text_rows(self, *ids: int) -> Ids:
        rows = np.full((len(ids), 1 + self._config.codebooks), NONE, np.int32)
        rows[:, 0] = ids
        return rows


def prompter(source: Source) -> Prompter:
    return HiggsPrompter(Config.read(source), TextTokenizer.from_tokenizer_json(source.folder))
