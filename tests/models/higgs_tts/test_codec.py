"""Higgs's codec, both ways, against the reference code's outputs."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from motet.models.clip_encoder import whole_length
from tests import goldens
from tests.models import driving

CASES = goldens.cases_of("higgs-tts")
CHECKPOINTS = list(dict.fromkeys(case.checkpoint for case in CASES))


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=str)
def test_decoder_equals_a_whole_decode_for_any_chunking(checkpoint, seed):
    prompter, loaded = driving.load(checkpoint)
    streams = [case.tensors["codes"] for case in checkpoint.cases]
    waveforms = driving.decode(
        loaded.codec, prompter.capabilities.hop, streams, random.Random(seed)
    )
    assert loaded.codec.lag == 9458
    for case, waveform in zip(checkpoint.cases, waveforms, strict=True):
        assert_close(waveform.numpy(), case.tensors["waveform"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", [case for case in CASES if case.clip_path], ids=str)
def test_encoder_matches_at_every_stage(case):
    encode, golden = driving.load(case.checkpoint)[1].encode, case.tensors
    clip = torch.from_numpy(case.clip_samples)
    length, hubert = whole_length(clip), encode.hubert
    assert_close(hubert.to_16k(clip)[:256].numpy(), golden["ref_16k_start"], atol=1e-6, rtol=0)
    assert_close(hubert(clip, length).numpy(), golden["ref_hubert"], atol=2e-5, rtol=1e-5)
    assert_close(
        encode.features(clip, length).numpy(), golden["ref_features"], atol=2e-5, rtol=1e-5
    )
    np.testing.assert_array_equal(encode(case.clip_samples).codes, golden["ref_codes"])


@pytest.mark.parametrize(
    "samples", [1, 23_999, *(24_000 + n for n in (0, 118, 119, 631, 632, 959))]
)
def test_a_blank_clip_has_the_shape_of_a_real_one(samples):
    """The two paths of the encoder round a clip's length differently; these are their edges."""
    prompter, loaded = driving.load(CHECKPOINTS[0])
    real, blank = loaded.encode(np.zeros(samples, np.float32)), prompter.blank_clip(samples)
    assert (real.codes.shape, real.codes.dtype) == (blank.codes.shape, blank.codes.dtype)
