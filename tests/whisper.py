"""Transcribe speech with Whisper, and count word errors as the demo's model card does."""

from functools import cache

import jiwer
import numpy as np
import pytest
import soxr

MODEL, RATE = "openai/whisper-base", 16_000
WINDOW, EARLIEST_CUT = 29 * RATE, 20 * RATE  # Whisper hears 30 s at a time
BATCH = 8


@cache
def _whisper():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    try:
        processor = WhisperProcessor.from_pretrained(MODEL)
        return processor, WhisperForConditionalGeneration.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} is neither cached nor reachable: {error}")


def transcribe(audio, rate=24_000):
    """`audio` is 16-bit PCM as bytes, or float samples, of any length."""
    return transcribe_all([audio], rate)[0]


def transcribe_all(audios, rate=24_000):
    processor, model = _whisper()
    windows = [(i, window) for i, audio in enumerate(audios) for window in _windows(audio, rate)]
    heard = [[] for _ in audios]
    for start in range(0, len(windows), BATCH):
        owners, batch = zip(*windows[start : start + BATCH], strict=True)
        features = processor(list(batch), sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe")
        for owner, row in zip(owners, tokens, strict=True):
            heard[owner].append(processor.decode(row, skip_special_tokens=True).strip())
    return [" ".join(parts) for parts in heard]


def word_error_rate(said, heard):
    """A fraction. Both are one string, or lists of as many."""
    normalize = _whisper()[0].tokenizer.normalize
    said, heard = ([texts] if isinstance(texts, str) else texts for texts in (said, heard))
    return jiwer.wer(list(map(normalize, said)), list(map(normalize, heard)))


def _windows(audio, rate):
    """Long audio is cut in the middle of its quietest fifth of a second, between words."""
    if isinstance(audio, bytes):
        audio = np.frombuffer(audio, np.int16) / 32768
    wave = soxr.resample(np.asarray(audio, np.float32), rate, RATE)
    while len(wave) > WINDOW:
        span, energy = RATE // 5, np.cumsum(wave[EARLIEST_CUT:WINDOW].astype(float) ** 2)
        cut = EARLIEST_CUT + int(np.argmin(energy[span:] - energy[:-span])) + span // 2
        yield wave[:cut]
        wave = wave[cut:]
    yield wave
