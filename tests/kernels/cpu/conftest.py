from dataclasses import replace

import pytest

from motet.kernels.cpu.jit import target
from motet.kernels.cpu.jit.program import team

HOST = target.host()
AVX2 = frozenset({"avx2", "fma", "f16c"})
# This machine can run each of these. `wide` has the layouts of AVX-512, and `sse2` those of Arm.
TARGETS = {} if HOST.features == AVX2 else {"host": HOST}
if HOST.features >= AVX2:
    TARGETS["avx2"] = replace(HOST, features=AVX2, width=16)
    TARGETS["wide"] = replace(HOST, features=AVX2, width=32)
    TARGETS["sse2"] = replace(HOST, features=frozenset(), width=16)


@pytest.fixture(params=TARGETS)
def every_target(request, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: TARGETS[request.param])


@pytest.fixture(autouse=True)
def several_threads():
    before = team().size
    team().resize(3)
    yield
    team().resize(before)
