"""Synthetic speech, whose word edges are known exactly."""

import numpy as np

RATE = 24_000
VOICES = {"a": (100, 3500, 6000), "m": (100, 350, 1500), "s": (4200, 8000, 1200)}
"""Each letter is noise between two frequencies, at an amplitude."""


def sound(letter, seconds, rate):
    low, high, amplitude = VOICES[letter]
    size = round(seconds * rate)
    spectrum = np.fft.rfft(np.random.default_rng(size).standard_normal(size))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    wave = np.fft.irfft(spectrum * np.where((low < hertz) & (hertz < high), 1, 0.02), size)
    return amplitude * wave / wave.std()


def speak(words, rng, rate=RATE, pause=0.3):
    """Return the audio and each word's span. The pace varies, so an even spread would be wrong."""
    waves, spans = [np.zeros(rate // 10)], []
    for word in words:
        start, pace = sum(map(len, waves)) / rate, rng.uniform(0.05, 0.11)
        waves += [sound(letter, pace, rate) for letter in word.rstrip(",.")]
        spans.append((start, sum(map(len, waves)) / rate))
        if word[-1] in ",.":
            waves.append(np.zeros(round(pause * rate)))
    return np.concatenate(waves).astype(np.int16).tobytes(), spans


def some_words(rng, count):
    stems = ["sam", "sama", "samam", "sasa", "sma"]
    return [rng.choice(stems) + rng.choice(["", "", "", ","]) for _ in range(count)]
