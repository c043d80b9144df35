"""Every golden, through the scheduler, the paged cache and the vocoder."""

import numpy as np
import pytest

from motet.engine.messages import Finished
from tests.engine.rig import Rig, rig_for
from tests.goldens import CHECKPOINTS

pytestmark = pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=str)


def check(cases, jobs, results):
    for case, job, heard in zip(cases, jobs, results, strict=True):
        assert isinstance(heard.end, Finished), (case.name, heard.end)
        codes, expected = heard.end.codes, case.tensors["codes"]
        if len(codes) < len(expected):  # a continuation's golden begins with the clip's frames
            codes = np.concatenate([job.prompt.primer, codes])
        np.testing.assert_array_equal(codes, expected, err_msg=case.name)
        np.testing.assert_allclose(heard.pcm, case.pcm, atol=1, rtol=0, err_msg=case.name)
        cut = heard.end.reason == "length"
        assert cut == (heard.end.steps == case.request.get("max_new_tokens")), case.name


def test_alone_and_streamed(checkpoint):
    rig = rig_for(checkpoint)
    jobs = [rig.job(case) for case in checkpoint.cases]
    results = [rig.run([job])[0] for job in jobs]
    check(checkpoint.cases, jobs, results)
    assert max(len(heard.chunks) for heard in results) > 3


def test_in_one_batch_with_staggered_starts_and_then_from_the_prefix_cache(checkpoint):
    rig = rig_for(checkpoint)
    jobs = [rig.job(case, paced=i % 2 == 0) for i, case in enumerate(checkpoint.cases)]
    check(checkpoint.cases, jobs, rig.run(jobs, stagger=2))

    before = rig.batcher.stats()
    assert max(rows for rows, _ in before.recent_steps) > 1
    check(checkpoint.cases, jobs, rig.run(jobs))
    after, size = rig.batcher.stats(), rig.scheduler.page_size
    whole_pages = sum((len(job.prompt.rows) - 1) // size * size for job in jobs)
    assert after.cached_positions - before.cached_positions == whole_pages > 0
    assert after.primed_frames == before.primed_frames


def test_in_a_pool_so_small_that_streams_are_preempted(checkpoint):
    rig = rig_for(checkpoint)
    cases = [case for case in checkpoint.cases for _ in range(2)]
    jobs = [rig.job(case) for case in cases]
    steps = [
        len(case.tensors["codes"]) + rig.prompter.capabilities.extra_steps + 2 for case in cases
    ]
    rig.empty_cache(max(len(job.prompt.rows) + n for job, n in zip(jobs, steps, strict=True)))
    before = rig.scheduler.preemptions
    check(cases, jobs, rig.run(jobs))
    assert rig.scheduler.preemptions > before


def test_with_the_text_embedding_and_the_clip_encoder_on_the_host(checkpoint):
    if not (cases := [case for case in checkpoint.cases if case.clip_path][:2]):
        pytest.skip("the checkpoints that clone have both parts")
    rig = Rig(checkpoint, offload="always")
    jobs = [rig.job(case) for case in cases]
    check(cases, jobs, rig.run(jobs))
