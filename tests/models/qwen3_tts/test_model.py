"""Qwen3-TTS against the reference code's outputs, stage by stage."""

import gzip
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from motet.models.checkpoint import BlankWeights
from motet.models.placement import Placement
from motet.models.qwen3_tts import model as qwen
from motet.models.source import Source
from motet.models.tokenizer import TextTokenizer
from tests import goldens
from tests.models import driving

CASES = [case for case in goldens.cases_of("qwen3-tts") if case.checkpoint != goldens.DEMO]
CHECKPOINTS = [c for c in goldens.CHECKPOINTS if c.family == "qwen3-tts"]
PUBLISHED = goldens.SHARED / "models/qwen3-tts/published"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published files here")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prompt_and_first_hidden_state_match(case):
    prompter, loaded = driving.load(case.checkpoint)
    embeds, hidden = driving.prompt_states(loaded.model, case.job(prompter, loaded.encode))
    assert_close(embeds.numpy(), case.tensors["prompt_embeds"], atol=2e-5, rtol=1e-5)
    assert_close(hidden.numpy(), case.tensors["first_hidden"], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=str)
def test_codec_equals_a_whole_decode_for_any_chunking(checkpoint):
    prompter, loaded = driving.load(checkpoint)
    streams = []
    for case in checkpoint.cases:
        primer = case.job(prompter, loaded.encode).prompt.primer
        codes = case.tensors["codes"]
        streams.append(codes if primer is None else np.concatenate([primer, codes]))
    waveforms = driving.decode(loaded.codec, prompter.capabilities.hop, streams, random.Random(1))
    for case, waveform in zip(checkpoint.cases, waveforms, strict=True):
        expected = case.tensors["waveform"]
        assert_close(waveform[-len(expected) :].numpy(), expected, atol=1e-5, rtol=0)


def test_live_text_gives_the_ids_of_the_whole_text():
    case = next(case for case in CASES if case.name == "custom-streaming-text-cut")
    prompter, _ = driving.load(case.checkpoint)
    whole = prompter.prompt(case.script())
    first, *words = case.request["text"].split(" ")
    live = prompter.prompt(replace(case.script(), text=first, live=True))
    feed = live.feed + sum((prompter.more(f" {word}", False) for word in words), ())
    assert np.array_equal(live.rows, whole.rows)
    assert feed + prompter.more("", True) == whole.feed


@needs_published
@pytest.mark.parametrize(
    "name", ["0.6B-CustomVoice", "1.7B-CustomVoice", "1.7B-VoiceDesign", "0.6B-Base", "1.7B-Base"]
)
def test_full_size_model_uses_exactly_the_published_tensors(name):
    folder, opened = PUBLISHED / f"Qwen3-TTS-12Hz-{name}", {}

    def open_blank(path, device):
        return opened.setdefault(path, BlankWeights(path, device))

    meta = Placement(torch.device("meta"), torch.bfloat16)
    qwen.load(Source(name, "qwen3_tts", folder), meta, meta, open_blank)
    assert len(opened) == 2
    for path, weights in opened.items():
        published = json.loads((path / "tensors.json").read_text())
        if not name.endswith("Base"):  # only Base has a use for the codec's encoder
            published = {k: v for k, v in published.items() if not k.startswith("encoder.")}
        assert {k: list(shape) for k, shape in weights.shapes.items()} == published


@needs_published
def test_published_vocabulary_gives_the_published_ids(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        packed = (PUBLISHED / "tokenizer" / f"{name}.gz").read_bytes()
        (tmp_path / name).write_bytes(gzip.decompress(packed))
    examples = json.loads((PUBLISHED / "tokenizer/examples.json").read_text())
    loaded = TextTokenizer.from_qwen2_files(tmp_path)
    assert all(loaded.encode(e["text"]) == e["ids"] for e in examples["plain"])

    folder = PUBLISHED / "Qwen3-TTS-12Hz-1.7B-CustomVoice"
    for name in ("config.json", "generation_config.json", "speech_tokenizer"):
        (tmp_path / name).symlink_to(folder / name)
    prompter = goldens.registry.prompter(Source("published", "qwen3_tts", tmp_path))
    templates = {e["kind"]: e["ids"] for e in reversed(examples["templates"])}
    script = goldens.Script("Your table is ready.", "ryan", "english", "Speak in a calm voice.")
    pad, bos, eod = templates["tts tokens"]
    assert prompter.prompt(script).rows[:, 0].tolist() == [
        *templates["instructions"],
        *templates["text"][:3],
        *[pad] * 5,
        bos,
        *templates["text"][3:-5],
        eod,
        pad,
    ]
