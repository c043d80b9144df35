"""MOSS-TTS's prompts: a chat turn that holds a form, in rows of one text id and N codes."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from motet.models.layers.delay_prompt import delayed
from motet.models.moss_tts import ttsd
from motet.models.moss_tts.config import Config
from motet.models.moss_tts.tidy import tidy
from motet.models.moss_tts.voice_generator import (
    clean_description,
    clean_text,
    keep_bracketed_words,
)
from motet.models.prompt import (
    SPEAKER_TAG,
    Capabilities,
    EncodedClip,
    Ids,
    Prompt,
    Prompter,
    Sampling,
    SamplingParams,
    Script,
    SpeakerClip,
)
from motet.models.source import Source
from motet.models.tokenizer import TextTokenizer

LANGUAGES = (
    *("arabic", "cantonese", "chinese", "czech", "danish", "dutch", "english", "finnish"),
    *("french", "german", "greek", "hebrew", "hindi", "hungarian", "italian", "japanese"),
    *("korean", "macedonian", "malay", "persian", "polish", "portuguese", "romanian", "russian"),
    *("spanish", "swahili", "swedish", "tagalog", "thai", "turkish", "vietnamese"),
)
TTSD_LANGUAGES = (
    *("arabic", "chinese", "czech", "danish", "english", "french", "german", "greek", "hebrew"),
    *("hungarian", "italian", "japanese", "korean", "persian", "polish", "portuguese", "russian"),
    *("spanish", "swedish", "turkish"),
)
SUPPORTS = frozenset(
    {"instructions", "language", "duration_tokens", "ref_audio", "ref_text", "repetition_penalty"}
)
SAMPLING = Sampling(
    main=SamplingParams(1.7, top_k=25, top_p=0.8), secondary=SamplingParams(1.5, top_k=50)
)
VOICE_GENERATOR_SAMPLING = SamplingParams(1.5, top_k=50, top_p=0.6, repetition_penalty=1.1)
TTSD_SAMPLING = Sampling(
    main=SamplingParams(1.1, top_k=50, top_p=0.9, repetition_penalty=1.1),
    secondary=SamplingParams(1.1, top_k=50, top_p=0.9),
)
PAUSE = re.compile(r"\[pause \d{1,4}(?:\.\d{1,4})?s\]")
FORM_HEAD = "user\n<user_inst>\n- Reference(s):\n"


class MossPrompter(Prompter):
    """A clip alone is cloned: it goes into the form. With a transcript it is continued: the
    transcript goes before the text, and the clip opens the model's own turn.
    """

    def __init__(self, config: Config, tokenizer: TextTokenizer) -> None:
        self._config = config
        self._encode = tokenizer.encode
        self.capabilities = Capabilities(
            family="moss-tts",
            sample_rate=config.codec.sample_rate,
            hop=config.codec.hop,
            context=config.context,
            sampling=SAMPLING,
            supports=SUPPORTS,
            languages=LANGUAGES,
            extra_steps=config.codebooks + 2,
            delay_steps=config.codebooks,
            tags=PAUSE,
        )

    def prompt(self, script: Script) -> Prompt:
        if script.clip is None:
            return Prompt(self._user_turn(script, script.text, []))
        if not script.ref_text or script.duration_tokens:  # a duration cannot count a clip in
            return Prompt(self._user_turn(script, script.text, [script.clip]))
        return self._continuing(
            self._user_turn(script, script.ref_text + script.text, []), script.clip
        )

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def blank_clip(self, samples: int) -> EncodedClip:
        return EncodedClip(
            np.zeros((samples // self.capabilities.hop, self._config.codebooks), np.int32)
        )

    def pause_seconds(self, text: str) -> float:
        return sum(float(tag[len("[pause ") : -len("s]")]) for tag in PAUSE.findall(text))

    def _user_turn(self, script: Script, text: str, clips: Sequence[EncodedClip | None]) -> Ids:
        """Give the form with a clip or None for each speaker, and the opening of the answer."""
        tokens, pad = self._config.tokens, self._config.pad
        rows = [self._rows(tokens.im_start)]
        written = FORM_HEAD if clips else FORM_HEAD + "None"
        for index, clip in enumerate(clips):
            written += f"\n[S{index + 1}]:" if index else "[S1]:"
            if clip is None:
                written += " None"
                continue
            block = _beside(tokens.user, delayed(clip.codes, pad, pad))
            rows += [self._rows(written + "\n", tokens.start), block, self._rows(tokens.end)]
            written = ""
        answer = (tokens.im_end, "\n", tokens.im_start, "assistant\n")
        return np.concatenate([*rows, self._rows(written + self._form(script, text), *answer)])

    def _continuing(self, user_turn: Ids, clip: EncodedClip) -> Prompt:
        """Open the model's answer with a clip, so that it speaks on from there."""
        tokens, pad, codes = self._config.tokens, self._config.pad, clip.codes
        spoken = _beside(tokens.speak, delayed(codes, pad, pad)[: len(codes)])
        # The model itself writes the upper codebooks of the clip's last frames.
        whole = max(len(codes) - self._config.codebooks + 1, 0)
        return Prompt(
            np.concatenate([user_turn, self._rows(tokens.start), spoken]),
            primer=codes[:whole] if whole else None,
            unheard=len(codes) - whole + 1,  # the official processor drops the first new frame too
        )

    def _form(self, script: Script, text: str) -> str:
        """All that follows the reference. The model was trained on the word None for a blank."""
        language = script.language and script.language.title().replace("Persian", "Persian (Farsi)")
        instructions, text = self._cleaned(script, text)
        fields: dict[str, object] = {
            "Instruction": instructions or None,
            "Tokens": script.duration_tokens,
            "Quality": None,
            "Sound Event": None,
            "Ambient Sound": None,
            "Language": language,
            **({"Scene": None} if self._config.variant == "MOSS-TTSD" else {}),
            "Text": text,
        }
        return "".join(f"\n- {name}:\n{value}" for name, value in fields.items()) + "\n</user_inst>"

    def _cleaned(self, script: Script, text: str) -> tuple[str, str]:
        """Give the instructions and the text as the checkpoint's own processor would."""
        return script.instructions or "", tidy(text, script.markup_free)

    def _rows(self, *parts: int | str) -> Ids:
        """Control ids and text, with no sound beside them."""
        ids: list[int] = []
        for part in parts:
            ids += self._encode(part) if isinstance(part, str) else [part]
        rows = np.full((len(ids), 1 + self._config.codebooks), self._config.pad, np.int32)
        rows[:, 0] = ids
        return rows


class VoiceGeneratorPrompter(MossPrompter):
    """MOSS-VoiceGenerator is the same model, trained to invent the speaker of a description.

    It fills in the same form, after a clean-up of its own, and takes no clip.
    """

    def __init__(self, config: Config, tokenizer: TextTokenizer) -> None:
        super().__init__(config, tokenizer)
        self.capabilities = replace(
            self.capabilities,
            sampling=replace(self.capabilities.sampling, main=VOICE_GENERATOR_SAMPLING),
            supports=frozenset({"instructions", "language", "repetition_penalty"}),
            languages=("chinese", "english"),
            designs_voices=True,
            needs_description=True,
            tags=None,
        )

    def pause_seconds(self, text: str) -> float:
        return 0.0

    def _cleaned(self, script: Script, text: str) -> tuple[str, str]:
        description = script.instructions or ""
        if script.markup_free:
            description, text = keep_bracketed_words(description), keep_bracketed_words(text)
        return clean_description(description), clean_text(text)


class TtsdPrompter(MossPrompter):
    """MOSS-TTSD is the same model, trained on dialogues in which tags say who speaks.

    The form holds a clip for each speaker. With transcripts the model also continues all the
    clips, joined end to end.
    """

    def __init__(self, config: Config, tokenizer: TextTokenizer) -> None:
        super().__init__(config, tokenizer)
        self.capabilities = replace(
            self.capabilities,
            sampling=TTSD_SAMPLING,
            supports=SUPPORTS - {"duration_tokens"} | {"references"},
            languages=TTSD_LANGUAGES,
            tags=SPEAKER_TAG,
        )

    def prompt(self, script: Script) -> Prompt:
        speakers = script.speakers
        if script.clip and not speakers:
            speakers = (SpeakerClip(script.clip, script.ref_text),)
        transcripts = [each.transcript for each in speakers if each.transcript]
        text = ttsd.protect_meaning(script.text) if script.markup_free else script.text
        text = ttsd.whole_text(transcripts, text)
        if script.markup_free:
            text = ttsd.restore_colons(text)
        clips: list[EncodedClip | None] = [each.clip for each in speakers]
        if clips:
            clips += [None] * (ttsd.highest_speaker(text) - len(clips))
        user_turn = self._user_turn(script, text, clips)
        if script.clip and transcripts:
            return self._continuing(user_turn, script.clip)
        return Prompt(user_turn)

    def pause_seconds(self, text: str) -> float:
        return 0.0

    def _cleaned(self, script: Script, text: str) -> tuple[str, str]:
        return script.instructions or "", text


def _beside(token: int, codes: Ids) -> Ids:
    return np.insert(codes, 0, token, axis=1)


def prompter(source: Source) -> MossPrompter:
    config, tokenizer = Config.read(source), TextTokenizer.from_tokenizer_json(source.folder)
    kinds = {
        "MOSS-TTS": MossPrompter,
        "MOSS-TTSD": TtsdPrompter,
        "MOSS-VoiceGenerator": VoiceGeneratorPrompter,
    }
    return kinds[config.variant](config, tokenizer)
