import pytest

import motet


@pytest.fixture(scope="session")
def demo():
    with motet.Synthesizer("demo") as synthesizer:
        yield synthesizer
