import contextlib

import pytest

from tests.bench.stub import Stub


@pytest.fixture
def stub():
    with contextlib.closing(Stub()) as stub:
        yield stub
