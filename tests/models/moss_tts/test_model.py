import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from motet.models.checkpoint import BlankWeights
from motet.models.moss_tts.config import Config
from motet.models.moss_tts.model import load
from motet.models.placement import Placement
from motet.models.prompt import EncodedClip, Sampling, SamplingParams, Script
from motet.models.slots import Slots
from motet.models.source import Source
from tests.goldens import SHARED, cases_of
from tests.models import driving

CASES = cases_of("moss-tts")
SMALL = next(case for case in CASES if case.name == "long")
PUBLISHED = SHARED / "models/moss-tts/published"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_greedy_steps_match_the_official_model(case):
    prompter, loaded = driving.load(case.checkpoint)
    job, golden = case.job(prompter, loaded.encode), case.tensors
    _, hidden = driving.prompt_states(loaded.model, job)
    np.testing.assert_allclose(hidden, golden["first_hidden"], atol=2e-5)

    rows, frames = driving.generate(loaded.model, job)
    np.testing.assert_array_equal(rows, golden["rows"])
    primer = [] if job.prompt.primer is None else job.prompt.primer.tolist()
    assert primer + frames.tolist() == golden["codes"].tolist()
    heard = len(frames) - job.prompt.unheard
    assert heard * prompter.capabilities.hop == len(golden["waveform"])
    assert len(rows) <= heard + prompter.capabilities.extra_steps


class Reference:
    """One greedy request, decided as the official loop does, with an `if` for every rule."""

    def __init__(self, config, heads, prompt, penalty):
        self.config, self.heads, self.penalty = config, heads, penalty
        self.rows = prompt.rows.tolist()
        self.steps, self.delays, self.done = 0, math.inf, False
        self.age = 0
        if self.rows[-1][0] == config.tokens.speak:
            self.age = [row[0] for row in self.rows][::-1].index(config.tokens.start) + 1
        self.first = len(self.rows) - max(self.age - 1, 0)

    def step(self, hidden):
        tokens, n = self.config.tokens, self.config.codebooks
        text = self._text(self.heads[0] @ hidden)
        self.rows.append([text, *(self._code(j, self.heads[j + 1] @ hidden) for j in range(n))])
        self.age += text in (tokens.start, tokens.speak, tokens.delay)
        if text == tokens.end:
            self.age = 0
        if self.delays == math.inf and text == tokens.delay:
            self.delays = 0
        self.delays = self.delays + 1 if self.delays < n else math.inf
        self.steps += 1
        self.done = text == tokens.im_end
        return self.rows[-1]

    def frames(self):
        n, pad = self.config.codebooks, self.config.pad
        rows = self.rows[self.first :]
        diagonals = [[rows[f + j][1 + j] for j in range(n)] for f in range(len(rows) - n + 1)]
        return [frame for frame in diagonals if pad not in frame]

    def _text(self, logits):
        tokens = self.config.tokens
        if self.delays < math.inf:
            return tokens.delay if self.delays < self.config.codebooks else tokens.end
        if not self.age:
            return tokens.im_end if self.steps else tokens.start
        allowed = sorted([tokens.speak, tokens.delay]) if self.steps else [tokens.speak]
        return max(allowed, key=lambda token: logits[token])

    def _code(self, j, logits):
        if j >= self.age or j < self.delays < math.inf:
            return self.config.pad
        for code in {row[1 + j] for row in self.rows}:
            logits[code] *= 1 / self.penalty if logits[code] > 0 else self.penalty
        return int(logits[: self.config.pad].argmax())


@pytest.mark.parametrize("seed", range(4))
@torch.inference_mode()
def test_the_batched_state_machine_decides_as_the_rules_do_for_each_request(seed):
    rng = np.random.default_rng(seed)
    prompter, loaded = driving.load(SMALL.checkpoint)
    model, config = loaded.model, Config.read(SMALL.checkpoint.source)
    weights = load_file(SMALL.checkpoint.folder / "model.safetensors")
    heads = [weights[f"lm_heads.{j}.weight"].double().numpy() for j in range(model.columns)]

    slots, requests = Slots(model.fields, 24, torch.device("cpu")), []
    for slot in range(slots.spare):
        shape = rng.integers(1, 2 * model.codebooks), model.codebooks
        clip = EncodedClip(rng.integers(config.pad, size=shape, dtype=np.int32))
        script = Script("Hi", clip=clip if slot % 3 else None, ref_text="So" * (slot % 3 == 2))
        prompt, penalty, record = prompter.prompt(script), rng.choice([1, 0.5, 2]), slots.blank()
        model.admit(
            record,
            prompt,
            Sampling(SamplingParams(0, repetition_penalty=penalty), SamplingParams(0)),
        )
        slots.write(slot, record)
        frames = [] if prompt.primer is None else prompt.primer.tolist()
        requests.append((Reference(config, heads, prompt, penalty), frames))

    while not all(reference.done for reference, _ in requests):
        batch = driving.ints([*rng.permutation(slots.spare)[:16], slots.spare, slots.spare])
        hidden = rng.standard_normal((len(batch), heads[0].shape[1]), np.float32)
        outcome = model.sample(torch.from_numpy(hidden), batch, slots)
        slots["step"][batch] += 1
        for i, slot in enumerate(batch[:-2]):
            reference, frames = requests[slot]
            if reference.done:
                assert not outcome.has_frame[i]
                continue
            assert outcome.row[i].tolist() == reference.step(hidden[i])
            assert outcome.done[i] == reference.done
            frames += [outcome.codes[i].tolist()] if outcome.has_frame[i] else []
            assert frames == reference.frames()


@pytest.mark.parametrize(
    "change",
    [{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.2}, {"repetition_penalty": 2}],
    ids=str,
)
@torch.inference_mode()
def test_a_sampling_field_changes_its_own_row_and_no_other(change):
    prompter, loaded = driving.load(SMALL.checkpoint)
    model, usual = loaded.model, prompter.capabilities.sampling
    changed = replace(usual, main=replace(usual.main, **change))
    clip = EncodedClip(np.random.default_rng(0).integers(48, size=(30, 6), dtype=np.int32))
    prompt = prompter.prompt(Script("Hi", clip=clip, ref_text="So"))
    slots = Slots(model.fields, 4, torch.device("cpu"))
    for slot, sampling in enumerate([usual, changed, usual, replace(usual, seed=1)]):
        record = slots.blank()
        model.admit(record, prompt, sampling)
        slots.write(slot, record)

    batch, rows = driving.ints(range(4)), []
    width = model.backbone.config.hidden
    for hidden in torch.randn(8, width, generator=torch.Generator().manual_seed(0)):
        rows.append(model.sample(hidden.repeat(4, 1), batch, slots).row)
        slots["step"][batch] += 1
    first, other, same, reseeded = torch.stack(rows, dim=1).tolist()
    assert first == same
    assert first != other
    assert first != reseeded


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published layouts")
@pytest.mark.parametrize("name", ["MOSS-TTS", "MOSS-TTS-v1.5"])
def test_the_full_size_model_takes_exactly_the_published_tensors(name):
    opened = []

    def open_blank(folder, device):
        opened.append(BlankWeights(folder, device))
        return opened[-1]

    source = Source(name, "moss_tts_delay", PUBLISHED / name, PUBLISHED / "MOSS-Audio-Tokenizer")
    meta = Placement(torch.device("meta"), torch.bfloat16)
    load(source, meta, meta, open_blank)
    assert [weights.folder for weights in opened] == [source.folder, source.codec_folder]
    for weights in opened:
        published = json.loads((weights.folder / "tensors.json").read_text())
        assert {name: list(shape) for name, shape in weights.shapes.items()} == published
