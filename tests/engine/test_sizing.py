import random

import pytest

from motet.engine.core.sizing import GB, Needs, divide, should_offload
from motet.engine.settings import Settings
from motet.errors import StartupError

QWEN = Needs(workspace=0.6 * GB, stream_workspace=6_700_000, state=3_500_000, position=114_688)
MOSS = Needs(workspace=0.3 * GB, stream_workspace=1_600_000, state=96_000_000, position=147_456)


@pytest.mark.parametrize("needs", [QWEN, MOSS])
def test_the_parts_fit_any_budget_that_holds_one_stream(needs):
    rng = random.Random(0)
    for memory in (1.0 * GB * 45 ** rng.random() for _ in range(300)):
        sizes = divide(Settings(), memory, needs, 512, page_size=8)
        states = (sizes.streams + 1 + sizes.voices) * needs.state
        workspace = needs.workspace + sizes.streams * needs.stream_workspace
        assert memory / 2 < workspace + states + (sizes.pages - 1) * 8 * needs.position <= memory
        assert sizes.pages * 8 >= 320 * sizes.streams


def test_flags_are_obeyed_or_refused_with_the_way_out():
    sizes = divide(Settings(max_streams=3, kv_cache_tokens=100), 5 * GB, QWEN, 512, page_size=8)
    assert (sizes.streams, sizes.pages) == (3, 13)
    with pytest.raises(StartupError, match=r"GB short for 512 streams.*--max-streams"):
        divide(Settings(max_streams=512), 20 * GB, MOSS, 512, page_size=8)


def test_a_refusal_names_only_what_could_help():
    with pytest.raises(StartupError, match=r"short for 1 stream .*--gpu-memory.*models") as refusal:
        divide(Settings(gpu_memory=17), 0.5 * GB, MOSS, 512, page_size=8)
    assert "--max-streams" not in str(refusal.value)


@pytest.mark.parametrize(
    ("offload", "allowed", "expected"),
    [
        ("auto", 21 * GB, True),
        ("auto", 75 * GB, False),
        ("auto", None, False),
        ("never", 21 * GB, False),
        ("always", 75 * GB, True),
    ],
)
def test_parts_stay_on_the_host_when_memory_is_short(offload, allowed, expected):
    assert should_offload(Settings(offload=offload), allowed, 20.5 * GB) is expected
