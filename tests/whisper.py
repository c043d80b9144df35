"""Transcribe speech with Whisper, and count word errors as `motet check` does."""

import os
from functools import cache

import numpy as np
import pytest


@cache
def _transcriber():
    from motet.check.transcriber import MODEL, Transcriber

    try:
        return Transcriber()
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{MODEL} is neither cached nor reachable: {error}")


def transcribe(audio, rate=24_000):
    """`audio` is 16-bit PCM as bytes, or float samples, of any length."""
    return transcribe_all([audio], rate)[0]


def transcribe_all(audios, rate=24_000):
    waves = (np.frombuffer(a, np.int16) / 32768 if isinstance(a, bytes) else a for a in audios)
    return _transcriber().transcribe([np.asarray(wave, np.float32) for wave in waves], rate)


def word_error_rate(said, heard):
    """A fraction. Both are one string, or lists of as many."""
    said, heard = ([texts] if isinstance(texts, str) else texts for texts in (said, heard))
    return _transcriber().word_error_rate(said, heard)
