"""Higgs's step against the reference code's outputs, and its checkpoints' layout."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from motet.errors import StartupError
from motet.models.checkpoint import BlankWeights
from motet.models.higgs_tts import model as higgs
from motet.models.higgs_tts.config import CODEC, PUBLISHED_CODEC_SHAPES, Config
from motet.models.placement import Placement
from motet.models.slots import Slots
from motet.models.source import Source, read_json
from tests import goldens
from tests.engine.rig import rig_for
from tests.models import driving

CASES = goldens.cases_of("higgs-tts")
TIED, UNTIED = dict.fromkeys(case.checkpoint for case in CASES)
PUBLISHED = goldens.SHARED / "models/higgs-tts/published/higgs-audio-v3-tts-4b"
CPU = torch.device("cpu")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_prompt_embeddings_and_first_logits_match(case, monkeypatch):
    prompter, loaded = driving.load(case.checkpoint)
    job = case.job(prompter, loaded.encode)
    embeds, _ = driving.prompt_states(loaded.model, job)
    assert_close(embeds.numpy(), case.tensors["prompt_embeds"], atol=1e-6, rtol=1e-6)

    def check(logits, *_):
        assert_close(logits[0].numpy(), case.tensors["first_logits"], atol=2e-5, rtol=1e-5)
        return logits.argmax(2).int()

    monkeypatch.setattr(loaded.model.books, "_sampler", check)
    assert len(driving.generate(loaded.model, replace(job, max_steps=1))[0]) == 1


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rows_and_frames_match(case):
    prompter, loaded = driving.load(case.checkpoint)
    rows, frames = driving.generate(loaded.model, case.job(prompter, loaded.encode))
    np.testing.assert_array_equal(rows[:, 1:], case.tensors["delayed_codes"])
    np.testing.assert_array_equal(frames, case.tensors["codes"])


def by_the_book(sampled, begin, end):
    """One request's rows and frames from its draws, and whether it ended, with plain counters."""
    n, rows, ramped, countdown, done = len(sampled[0]), [], 0, None, False
    for row in sampled:
        if ramped < n:
            row = row[: ramped + 1] + [begin] * (n - ramped - 1)
            ramped += 1
        elif countdown is not None:
            countdown -= 1
            done = countdown == 0
        elif row[0] == end:
            countdown, done = n - 2, n <= 2
        rows.append(row)
        if done:
            break
    frames = [[rows[t + j][j] for j in range(n)] for t in range(len(rows) - n + 1)]
    return rows, [[code if code < begin else 0 for code in frame] for frame in frames], done


class ZeroWeights(BlankWeights):
    def _read(self, name):
        return torch.zeros(self.shapes[name])


@pytest.mark.parametrize("n", [1, 2, 3, 4, 8])
def test_delay_rules_hold_for_any_draws_in_a_batch_of_any_ages(n):
    rng, streams, steps = random.Random(n), 24, 2 * n + 6
    config = replace(Config.read(TIED.source), codebooks=n, codes=4)
    model = higgs.HiggsModel(config, ZeroWeights(TIED.folder, CPU), Placement())
    slots = Slots(model.fields, streams, CPU)
    sampled = np.random.default_rng(n).integers(config.end + 1, size=(streams, steps, n)).tolist()
    rows, frames, done = [[] for _ in sampled], [[] for _ in sampled], [False] * streams
    model.books.sample = lambda scripted, *_: scripted

    while running := [s for s in range(streams) if not done[s] and len(rows[s]) < steps]:
        batch = rng.sample(running, rng.randint(1, len(running)))
        slot = driving.ints(batch)
        outcome = model.sample(driving.ints([sampled[s][len(rows[s])] for s in batch]), slot, slots)
        slots["step"][slot] += 1
        for i, s in enumerate(batch):
            rows[s].append(outcome.row[i, 1:].tolist())
            frames[s] += [outcome.codes[i].tolist()] if outcome.has_frame[i] else []
            done[s] = bool(outcome.done[i])

    expected = [by_the_book(script, config.begin, config.end) for script in sampled]
    assert list(zip(rows, frames, done, strict=True)) == expected
    assert set(done) == {True, False}


def test_rotary_table_is_rounded_in_bf16_only():
    exact = driving.load(TIED)[1].model.backbone.layers[0].attend.rope
    placement = Placement(dtype=torch.bfloat16)
    rounded = higgs.load(TIED.source, placement, placement).model.backbone.layers[0].attend.rope
    assert torch.equal(rounded, exact.bfloat16().float())
    assert not torch.equal(rounded, exact)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published files here")
def test_full_size_model_uses_exactly_the_published_tensors():
    meta = Placement(torch.device("meta"), torch.bfloat16)
    blank = BlankWeights(PUBLISHED, meta.device)
    blank.shapes.update(PUBLISHED_CODEC_SHAPES)
    source = Source("published", "higgs_multimodal_qwen3", PUBLISHED)
    loaded = higgs.load(source, meta, meta, lambda *_: blank)
    shapes = {name: list(shape) for name, shape in blank.shapes.items()}
    assert shapes == read_json(PUBLISHED / "tensors.json")
    assert loaded.model.backbone.config.positions == 8192


def load_without(name, checkpoint, folder):
    tensors = load_file(checkpoint.folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(checkpoint.folder / "config.json", folder)
    return higgs.load(replace(checkpoint.source, folder=folder), Placement(), Placement())


def test_a_tied_head_need_not_be_stored(tmp_path):
    model = load_without("tied.head.modality_heads.0.weight", TIED, tmp_path).model
    head = model.books._head.weight
    assert torch.equal(head, model.embedding.table[-len(head) :])


@pytest.mark.parametrize(
    "name",
    [
        "tied.head.modality_heads.0.weight",
        f"{CODEC}.acoustic_decoder.block.2.conv_t1.bias",
        f"{CODEC}.semantic_model.encoder.layers.0.feed_forward.intermediate_dense.weight",
    ],
)
def test_a_missing_tensor_fails_by_name(name, tmp_path):
    with pytest.raises(StartupError, match=f"lacks the tensor {name}"):
        load_without(name, UNTIED, tmp_path)


def test_a_speech_recogniser_is_refused(tmp_path):
    config = read_json(TIED.folder / "config.json")
    config["audio_encoder_config"]["encoder_type"] = "whisper"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="'whisper', so it recognises speech"):
        Config.read(replace(TIED.source, folder=tmp_path))


@pytest.mark.parametrize("steps", [1, 7])
def test_a_cut_before_the_first_whole_frame_gives_no_samples(steps):
    rig = rig_for(TIED)
    [heard] = rig.run([replace(rig.job(CASES[0]), max_steps=steps)])
    assert (heard.chunks, heard.end.reason, heard.end.steps) == ([], "length", steps)
