"""Word starts by forced alignment with wav2vec2, as a reference for motet's own word times."""

import re
from functools import cache

import numpy as np
import pytest
import soxr

MODEL, RATE = "facebook/wav2vec2-base-960h", 16_000
FRAME_SECONDS = 0.02
LAG_SECONDS = 0.019
"""The model marks a letter this long after its sound begins, as measured on Piper's speech."""


@cache
def _wav2vec2():
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    try:
        return Wav2Vec2Processor.from_pretrained(MODEL), Wav2Vec2ForCTC.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} is neither cached nor reachable: {error}")


def word_starts(pcm, words, rate=24_000, complete=True):
    """Return the start of each word, in seconds. Numbers must be spelled out, as in 'forty-two'.

    If the audio is not `complete`, only the words that it reaches are returned.
    """
    import torch

    processor, model = _wav2vec2()
    samples = soxr.resample(np.frombuffer(pcm, np.int16) / np.float32(32768), rate, RATE)
    with torch.inference_mode():
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt").input_values
        scores = model(inputs).logits[0].log_softmax(-1).numpy()
    spelled = [re.sub(r"[^A-Z'|]", "", word.upper().replace("-", "|")) for word in words]
    tokens = processor.tokenizer.convert_tokens_to_ids(list("|".join(spelled)))
    frames = _first_frames(scores, tokens, processor.tokenizer.pad_token_id, complete)
    first_letters = np.cumsum([0, *(len(word) + 1 for word in spelled[:-1])])
    starts = frames[first_letters]
    return starts[starts < len(scores)] * FRAME_SECONDS - LAG_SECONDS


def _first_frames(scores, tokens, blank, complete):
    """Find the best CTC path that spells `tokens`, and return the first frame of each token."""
    states = np.full(2 * len(tokens) + 1, blank)
    states[1::2] = tokens
    may_skip = np.r_[False, False, states[2:] != states[:-2]]
    best = np.r_[0.0, np.full(len(states) - 1, -np.inf)]
    moves = []
    for frame in scores:
        skip = np.where(may_skip, np.roll(best, 2), -np.inf)
        choices = np.stack([best, np.r_[-np.inf, best[:-1]], skip])
        moves.append(choices.argmax(0))
        best = choices.max(0) + frame[states]
    state = len(states) - 2 + best[-2:].argmax() if complete else best.argmax()
    path = []
    for move in reversed(moves):
        path.append(state)
        state -= move[state]
    return np.searchsorted(path[::-1], np.arange(1, len(states), 2))
