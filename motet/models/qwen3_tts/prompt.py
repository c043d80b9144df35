"""Qwen's prompts. A row is a text id, a talker id (a first code or a tag), and the other codes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
from motet.models.qwen3_tts.config import TASK_TYPES
from motet.models.source import Source, read_json
from motet.models.tokenizer import TextTokenizer

SPEAKER = -3
"""In the talker's column, this marks the position of the clip's speaker vector."""


class QwenPrompter(Prompter):
    def __init__(self, source: Source) -> None:
        self.config = read_json(source.folder / "config.json")
        self.talker = self.config["talker_config"]
        self.codec = read_json(source.folder / "speech_tokenizer/config.json")
        # Requests name a voice in lower case, but fine-tuning keeps the case that it was given.
        self.speakers, self.dialects = (
            {name.lower(): value for name, value in (self.talker.get(key) or {}).items()}
            for key in ("spk_id", "spk_is_dialect")
        )
        self._encode = TextTokenizer.from_qwen2_files(source.folder).encode
        self.capabilities = self._capabilities(read_json(source.folder / "generation_config.json"))
        self.pad, self.bos, self.eod, self.im_start, self.im_end = (
            self.config[f"{name}_token_id"]
            for name in ("tts_pad", "tts_bos", "tts_eos", "im_start", "im_end")
        )
        self.newline = self._encode("\n")
        self.user = [self.im_start, *self._encode("user"), *self.newline]
        self.assistant = [self.im_start, *self._encode("assistant"), *self.newline]

    def prompt(self, script: Script) -> Prompt:
        head = self.assistant
        if script.instructions:
            told = self._encode(script.instructions)
            head = [*self.user, *told, self.im_end, *self.newline, *head]
        tags = self._tags(script)
        parts = [self._rows(head, NONE), self._rows([self.pad] * len(tags[1:]) + [self.bos], tags)]

        # To continue a clip, the prompt needs the start of the text beside the clip's frames.
        # Live text has not arrived yet, so it is cloned from the speaker vector alone.
        text, primer = self._encode(script.text), None
        if script.clip and script.ref_text and not script.live:
            text, primer = self._encode(script.ref_text) + text, script.clip.codes
        if not script.live:
            text.append(self.eod)
        audio = self._rows([self.pad] * (1 if primer is None else 1 + len(primer)), NONE)
        audio[0, 1] = self.talker["codec_bos_id"]
        if primer is not None:
            audio[1:, 1:] = primer

        whole_text = script.non_streaming_mode
        if whole_text is None:
            whole_text = not self.capabilities.needs_clip
        if whole_text and not script.live:
            parts.append(self._rows(text, self.talker["codec_pad_id"]))
            feed = []
        else:
            audio[: len(text), 0], feed = text[: len(audio)], text[len(audio) :]
        return Prompt(
            rows=np.concatenate([*parts, audio]),
            vector=script.clip.vector if script.clip else None,
            feed=tuple(feed) if script.live else (*feed, self.pad),
            live=script.live,
            primer=primer,
        )

    def more(self, text: str, final: bool) -> tuple[int, ...]:
        return (*self._encode(text), *((self.eod, self.pad) if final else ()))

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def blank_clip(self, samples: int) -> EncodedClip:
        frames = math.ceil(samples / self.codec["encode_downsample_rate"])
        codes = np.zeros((frames, self.talker["num_code_groups"]), np.int32)
        return EncodedClip(codes, np.zeros(self.talker["hidden_size"], np.float32))

    def _rows(self, text: Sequence[int], talker: Sequence[int] | int) -> Ids:
        rows = np.full((len(text), 1 + self.talker["num_code_groups"]), NONE, np.int32)
        rows[:, 0], rows[:, 1] = text, talker
        return rows

    def _tags(self, script: Script) -> list[int]:
        ids, language = self.talker, script.language
        if script.voice and language in (None, "chinese"):
            language = self.dialects.get(script.voice) or language
        tags = [
            ids["codec_think_id" if language else "codec_nothink_id"],
            ids["codec_think_bos_id"],
        ]
        if language:
            tags.append(ids["codec_language_id"][language])
        tags.append(ids["codec_think_eos_id"])
        if script.clip:
            tags.append(SPEAKER)
        elif script.voice:
            tags.append(self.speakers[script.voice])
        return [*tags, ids["codec_pad_id"]]

    def _capabilities(self, generation: Mapping[str, Any]) -> Capabilities:
        task = TASK_TYPES[self.config["tts_model_type"]]
        supports = {"language", "non_streaming_mode", "repetition_penalty", "task_type"}
        supports |= {"subtalker_temperature", "subtalker_top_k", "subtalker_top_p"}
        if task == "Base":
            supports |= {"ref_audio", "ref_text", "x_vector_only_mode"}
        elif task == "VoiceDesign" or self.config["tts_model_size"] != "0b6":
            supports.add("instructions")

        def params(prefix: str, switch: str, penalty: float) -> SamplingParams:
            temperature = generation.get(f"{prefix}temperature", 0.9)
            top_k, top_p = generation.get(f"{prefix}top_k", 50), generation.get(f"{prefix}top_p", 1)
            return SamplingParams(
                temperature if generation.get(switch, True) else 0, top_k, top_p, penalty
            )

        return Capabilities(
            family="qwen3-tts",
            sample_rate=self.codec["output_sample_rate"],
            hop=self.codec["decode_upsample_rate"],
            context=self.talker["max_position_embeddings"],
            sampling=Sampling(
                main=params("", "do_sample", generation.get("repetition_penalty", 1.05)),
                secondary=params("subtalker_", "subtalker_dosample", 1.0),
            ),
            supports=frozenset(supports),
            voices=tuple(self.speakers),
            languages=tuple(n for n in self.talker["codec_language_id"] if "dialect" not in n),
            task_type=task,
            needs_clip=task == "Base",
            designs_voices=task == "VoiceDesign",
            takes_live_text=True,
            silent_frames=1,
        )


prompter = QwenPrompter
