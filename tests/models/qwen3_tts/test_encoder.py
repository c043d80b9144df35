"""Base's two clip encoders against the reference code's outputs."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from motet.models.checkpoint import BlankWeights, Weights
from motet.models.clip_encoder import whole_length
from motet.models.qwen3_tts.mimi import MimiEncoder
from motet.models.source import read_json
from tests import goldens
from tests.models import driving

CLONES = [case for case in goldens.cases_of("qwen3-tts") if case.clip_path]
BASE = CLONES[0].checkpoint
CPU = torch.device("cpu")


@pytest.mark.parametrize("case", CLONES, ids=str)
def test_mel_and_speaker_vector_match(case):
    encode = driving.load(case.checkpoint)[1].encode
    clip = torch.from_numpy(case.clip_samples)
    mel = encode.speaker.mel(clip, whole_length(clip))
    assert_close(mel.T[:4].numpy(), case.tensors["mel_head"], atol=2e-5, rtol=1e-5)
    vector = encode(case.clip_samples).vector
    assert_close(vector, case.tensors["speaker_embedding"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", [c for c in CLONES if "ref_codes" in c.tensors], ids=str)
def test_codes_match(case):
    codes = driving.load(case.checkpoint)[1].encode(case.clip_samples).codes
    np.testing.assert_array_equal(codes, case.tensors["ref_codes"], strict=True)


@pytest.mark.parametrize("samples", [23_999, 24_000, 24_001, 24_240, 24_241])
def test_a_blank_clip_has_the_shape_of_a_real_one(samples):
    prompter, loaded = driving.load(BASE)
    real, blank = loaded.encode(np.zeros(samples, np.float32)), prompter.blank_clip(samples)
    assert (real.codes.shape, real.vector.shape) == (blank.codes.shape, blank.vector.shape)


@pytest.mark.parametrize("checkpoint", [BASE, goldens.DEMO], ids=str)
def test_the_config_alone_gives_the_layout_of_the_codec_encoder(checkpoint):
    folder = checkpoint.folder / "speech_tokenizer"
    blank = BlankWeights(folder, torch.device("meta"))
    MimiEncoder(read_json(folder / "config.json"), blank)
    stored = Weights(folder, CPU).shapes
    assert blank.shapes == {k: v for k, v in stored.items() if k.startswith("encoder.")}


@pytest.mark.slow
def test_a_clip_longer_than_the_attention_window_gives_the_codes_of_transformers():
    from transformers import MimiConfig, MimiModel

    folder = BASE.folder / "speech_tokenizer"
    config = read_json(folder / "config.json")
    config["encoder_config"]["sliding_window"] = 7  # a golden clip is over 100 steps long
    tensors = {
        name.removeprefix("encoder."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.startswith("encoder.")
    }
    mimi = MimiModel.from_pretrained(
        None, config=MimiConfig(**config["encoder_config"]), state_dict=tensors
    )
    clip = torch.from_numpy(CLONES[0].clip_samples)
    with torch.inference_mode():
        expected = mimi.encode(clip[None, None]).audio_codes[0].T
    codes = MimiEncoder(config, Weights(folder, CPU))(clip, whole_length(clip))
    assert_close(codes, expected[:, : config["encoder_valid_num_quantizers"]])
    assert (codes.numpy() != driving.load(BASE)[1].encode(clip.numpy()).codes).any()
