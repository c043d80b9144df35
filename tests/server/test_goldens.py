"""Every family, end to end over HTTP. `MOTET_DEVICE` and `MOTET_DTYPE` choose where it runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.goldens import CHECKPOINTS
from tests.servers import TINY, start_server


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(c, id=str(c), marks=[] if c.folder == TINY else [pytest.mark.slow])
        for c in CHECKPOINTS
    ],
)
def checkpoint(request):
    return request.param


@pytest.fixture(scope="module")
def server(checkpoint, servers):
    if checkpoint.folder == TINY:
        yield servers(TINY)
    else:  # not kept for the session: a dozen engines would be held at once
        codec = ["--codec", checkpoint.codec] if checkpoint.codec else []
        with start_server(checkpoint.folder, *codec) as server:
            yield server


def samples(server, body):
    response = server.speak(**body)
    assert response.status_code == 200, response.text
    return np.frombuffer(response.content, "<i2").astype(int)


def together(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: samples(server, body), bodies))


def alike(a, b):
    """The same codes: only the rounding to 16 bits may differ."""
    return a.shape == b.shape and np.abs(a - b).max() <= 1


@pytest.fixture
def drawn(checkpoint):
    """A request that is sampled, and cut short."""
    steps = 12 if checkpoint.family == "qwen3-tts" else 44
    body = checkpoint.cases[0].body | {"seed": 11, "temperature": 1.2, "max_new_tokens": steps}
    return body | {"top_k": 30, "top_p": 1}


@pytest.mark.parametrize("stream", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_golden_matches_alone(checkpoint, server, stream):
    for case in checkpoint.cases:
        assert alike(samples(server, case.body | {"stream": stream}), case.pcm), case


@pytest.mark.slow
def test_the_goldens_match_side_by_side(checkpoint, server):
    cases = checkpoint.cases * 2
    bodies = [case.body | {"stream": i % 3 > 0} for i, case in enumerate(cases)]
    for case, heard in zip(cases, together(server, bodies), strict=True):
        assert alike(heard, case.pcm), case


def test_each_sampling_field_changes_the_sound(checkpoint, server, drawn):
    changes = {"seed": 12, "temperature": 0.2, "top_k": 1, "top_p": 0.05}
    optional = {
        "repetition_penalty": 0.1,
        "subtalker_temperature": 0.1,
        "subtalker_top_k": 1,
        "subtalker_top_p": 0.05,
    }
    supports = server.http.get("/v1/models/any").json()["supports"]
    changes |= {field: value for field, value in optional.items() if field in supports}
    base, *changed = together(server, [drawn, *(drawn | {k: v} for k, v in changes.items())])
    assert [k for k, heard in zip(changes, changed, strict=True) if alike(heard, base)] == []
    if checkpoint.family == "qwen3-tts":
        assert changes.keys() >= optional.keys()


@pytest.mark.slow
def test_a_seed_repeats_among_neighbours_and_no_seed_varies(server, drawn):
    alone = samples(server, drawn)
    unseeded = drawn | {"seed": None}
    neighbours = [unseeded, unseeded, drawn | {"input": "Another text.", "top_k": 3}]
    first, second, _, again, twin = together(server, [*neighbours, drawn, drawn])
    assert alike(again, alone)
    assert alike(twin, alone)
    assert not alike(first, second)
