import random

import numpy as np
import pytest
import torch

from motet.models.clip_encoder import whole_length
from motet.models.moss_tts import codec
from tests.goldens import cases_of
from tests.models import driving

CASES = cases_of("moss-tts")
CHECKPOINTS = list(dict.fromkeys(case.checkpoint for case in CASES))


@pytest.mark.parametrize("case", [case for case in CASES if case.clip_path], ids=str)
def test_clips_encode_as_in_the_official_codec(case):
    encode = driving.load(case.checkpoint)[1].encode
    clip = torch.from_numpy(case.clip_samples)
    latent = encode.latent(clip, whole_length(clip))
    np.testing.assert_allclose(latent, case.tensors["ref_latent"], atol=1e-5)
    np.testing.assert_array_equal(encode(case.clip_samples).codes, case.tensors["ref_codes"])


def test_a_long_clip_is_encoded_in_blocks_as_it_is_in_one_piece(monkeypatch):
    case = next(case for case in CASES if case.clip_path)
    encode = driving.load(case.checkpoint)[1].encode
    clip = torch.from_numpy(np.resize(case.clip_samples, 12 * 24000))  # longer than the window
    whole = encode.latent(clip, whole_length(clip))
    monkeypatch.setattr(codec, "ATTENTION_BLOCK_FRAMES", 17)
    np.testing.assert_allclose(encode.latent(clip, whole_length(clip)), whole, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=str)
def test_any_chunking_in_any_company_gives_the_official_waveform(checkpoint, seed):
    prompter, loaded = driving.load(checkpoint)
    hop, cases = prompter.capabilities.hop, checkpoint.cases
    streams = [case.tensors["codes"] for case in cases]
    waveforms = driving.decode(loaded.codec, hop, streams, random.Random(seed))
    for case, waveform in zip(cases, waveforms, strict=True):
        unheard = (
            len(case.tensors["ref_codes"]) + 1
            if ("ref_text" in case.request or case.references)
            else 0
        )
        np.testing.assert_allclose(waveform[unheard * hop :], case.tensors["waveform"], atol=1e-5)
