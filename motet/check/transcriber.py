"""Transcribes English speech with Whisper, and counts word errors. It needs the `check` extra."""

from collections.abc import Iterator, Sequence
from typing import Any

import jiwer
import numpy as np
import soxr
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from motet.models.prompt import Samples

MODEL = "openai/whisper-base"
RATE = 16_000
WINDOW, EARLIEST_CUT = 29 * RATE, 20 * RATE  # Whisper hears 30 s at a time.
BATCH = 8


class Transcriber:
    """Creating it downloads Whisper once, and raises `OSError` if that is not possible."""

    def __init__(self) -> None:
        self._processor: Any = WhisperProcessor.from_pretrained(MODEL)
        self._model: Any = WhisperForConditionalGeneration.from_pretrained(MODEL)

    def transcribe(self, waves: Sequence[Samples], rate: int) -> list[str]:
        """Give the text of each wave. A wave may have any length."""
        windows = [(i, window) for i, wave in enumerate(waves) for window in _windows(wave, rate)]
        heard: list[list[str]] = [[] for _ in waves]
        for start in range(0, len(windows), BATCH):
            owners, batch = zip(*windows[start : start + BATCH], strict=True)
            inputs = self._processor(list(batch), sampling_rate=RATE, return_tensors="pt")
            tokens = self._model.generate(inputs.input_features, language="en", task="transcribe")
            for owner, row in zip(owners, tokens, strict=True):
                heard[owner].append(self._processor.decode(row, skip_special_tokens=True).strip())
        return [" ".join(parts) for parts in heard]

    def word_error_rate(self, said: Sequence[str], heard: Sequence[str]) -> float:
        """Return the errors as a fraction of the words said. Case and punctuation do not count."""
        normalize = self._processor.tokenizer.normalize
        return float(jiwer.wer(list(map(normalize, said)), list(map(normalize, heard))))


def _windows(wave: Samples, rate: int) -> Iterator[Samples]:
    """Cut long audio in the middle of its quietest fifth of a second, which is between words."""
    wave = soxr.resample(wave, rate, RATE)
    while len(wave) > WINDOW:
        span, energy = RATE // 5, np.cumsum(wave[EARLIEST_CUT:WINDOW].astype(float) ** 2)
        cut = EARLIEST_CUT + int(np.argmin(energy[span:] - energy[:-span])) + span // 2
        yield wave[:cut]
        wave = wave[cut:]
    yield wave
