"""Requests side by side in a real batcher: independence, live text, cancelling and failure."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from motet.engine import messages as m
from motet.models.prompt import Sampling, SamplingParams
from tests.engine.rig import Rig, rig_for
from tests.goldens import CASES

BY_NAME = {str(case): case for case in CASES}
ONE_OF_EACH = [BY_NAME[n] for n in ("qwen3-tts/dialect-auto", "moss-tts/long", "higgs-tts/plain")]


def sampled(job, seed, params=None):
    params = params or SamplingParams(1.2, 20, 0.95, 1.2)
    return replace(job, sampling=Sampling(params, SamplingParams(0.5), seed), max_steps=24)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_draws_depend_on_the_seed_and_not_on_slot_neighbours_or_preemption(case):
    rig = rig_for(case.checkpoint)
    job = sampled(rig.job(case), seed=-(2**63))
    (alone,), (again,) = rig.run([job]), rig.run([job])
    assert alone.chunks == again.chunks

    others = [
        sampled(job, seed, SamplingParams(0.4 * seed, seed, 1 - seed / 9)) for seed in range(1, 4)
    ]
    rig.empty_cache(len(job.prompt.rows) + 32)
    *neighbours, beside = rig.run([*others, job], stagger=1)
    np.testing.assert_array_equal(beside.end.codes, alone.end.codes)
    assert not any(np.array_equal(n.end.codes, alone.end.codes) for n in neighbours)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_the_first_sound_is_decoded_at_once_and_before_any_later_step(case):
    rig = rig_for(case.checkpoint)
    id, spec = rig.submit(rig.job(case)), rig.batcher.vocoder.spec
    stream = rig.batcher.streams[id]
    while stream.decoded <= stream.quiet_frames:
        rig.turn()
    assert stream.launched == spec.opening_steps
    assert stream.frames == stream.decoded == stream.quiet_frames + spec.silent_frames + 1
    rig.drain()


def test_extreme_settings_mean_what_they_say():
    case = BY_NAME["qwen3-tts/dialect-auto"]
    rig = rig_for(case.checkpoint)
    choices = [
        SamplingParams(0),
        SamplingParams(1, top_p=1e-300),
        SamplingParams(1),
        SamplingParams(1, top_k=2**31 - 1),
    ]
    greedy, narrowest, free, widest = rig.run(
        [sampled(rig.job(case), 1, params) for params in choices]
    )
    np.testing.assert_array_equal(narrowest.end.codes, greedy.end.codes)
    np.testing.assert_array_equal(widest.end.codes, free.end.codes)


def test_text_that_arrives_late_gives_the_same_audio():
    case = BY_NAME["qwen3-tts/custom-streaming-text-cut"]
    rig = rig_for(case.checkpoint)
    first, *words = case.request["text"].split(" ")
    prompt = rig.prompter.prompt(replace(case.script(), text=first, live=True))
    id = rig.submit(replace(rig.job(case), prompt=prompt))
    rig.turn(6)
    assert rig.heard[id].chunks
    assert rig.heard[id].end is None
    for word in words:
        rig.batcher.handle(m.Feed(id, rig.prompter.more(f" {word}", False), False))
        rig.turn(3)
    rig.drain()
    np.testing.assert_allclose(rig.heard[id].pcm, case.pcm, atol=1, rtol=0)


def test_a_cancel_frees_slot_and_pages_at_once_and_leaves_no_trace_in_them():
    case = BY_NAME["qwen3-tts/dialect-auto"]
    rig = rig_for(case.checkpoint)
    id = rig.submit(rig.job(BY_NAME["qwen3-tts/custom-long"]))
    rig.turn(9)
    rig.batcher.handle(m.Cancel(id))
    assert (rig.batcher.stats().running, rig.batcher.stats().kv_tokens_used) == (0, 0)
    heard = len(rig.heard[id].chunks)

    (successor,) = rig.run([rig.job(case)])
    np.testing.assert_allclose(successor.pcm, case.pcm, atol=1, rtol=0)
    assert (len(rig.heard[id].chunks), rig.heard[id].end) == (heard, None)


@pytest.mark.parametrize("where", ["model", "codec"])
def test_a_request_that_goes_non_finite_fails_alone(where):
    case = BY_NAME["qwen3-tts/clone-embedding"]
    rig = rig_for(case.checkpoint)
    good = bad = rig.job(case)
    if where == "model":
        bad = replace(good, prompt=replace(good.prompt, vector=good.prompt.vector * np.nan))
    victim, neighbour = rig.submit(bad), rig.submit(good)
    if where == "codec":
        while not rig.heard[victim].chunks:
            rig.turn()
        vocoder, slot = rig.batcher.vocoder, rig.batcher.streams[victim].slot
        with torch.inference_mode():
            vocoder.executor.do(lambda: vocoder._state[slot].fill_(torch.nan))
    rig.drain()
    assert rig.heard[victim].end.code == "generation_failed"
    for heard in (rig.heard[neighbour], *rig.run([good, good])):
        np.testing.assert_allclose(heard.pcm, case.pcm, atol=1, rtol=0)


def test_the_context_bounds_prompt_and_steps():
    case = BY_NAME["qwen3-tts/custom-long"]
    rig = Rig(case.checkpoint, kv_cache_tokens=32, max_streams=2)
    job = rig.job(case)
    too_long = replace(job, prompt=replace(job.prompt, rows=job.prompt.rows.repeat(4, axis=0)))
    cut, refused = rig.run([job, too_long])
    assert (cut.end.reason, cut.end.steps) == ("length", 32 - len(job.prompt.rows))
    assert refused.end.code == "input_too_long"
