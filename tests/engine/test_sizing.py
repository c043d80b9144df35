import pytest

from motet.engine.core.sizing import GB, divide
from motet.engine.settings import Settings
from motet.errors import StartupError

QWEN = {"state_bytes": 3_500_000, "position_bytes": 114_688, "page_size": 8}
MOSS = {"state_bytes": 96_000_000, "position_bytes": 147_456, "page_size": 8}


@pytest.mark.parametrize("model", [QWEN, MOSS])
@pytest.mark.parametrize("memory", [1 * GB, 5 * GB, 45 * GB])
def test_the_parts_fit_the_budget(model, memory):
    sizes = divide(Settings(), memory, 512, **model)
    states = (sizes.streams + 1 + sizes.voices) * model["state_bytes"]
    assert memory / 2 < states + (sizes.pages - 1) * 8 * model["position_bytes"] <= memory
    assert sizes.pages * 8 >= 320 * sizes.streams


def test_flags_are_obeyed_or_refused_with_the_way_out():
    sizes = divide(Settings(max_streams=3, kv_cache_tokens=100), 5 * GB, 512, **QWEN)
    assert (sizes.streams, sizes.pages) == (3, 13)
    with pytest.raises(StartupError, match=r"GB short for 512 streams.*--max-streams"):
        divide(Settings(max_streams=512), 20 * GB, 512, **MOSS)
