import pytest

from tests.speech.scripted import allow_any_pace


@pytest.fixture(autouse=True)
def pace(monkeypatch):
    allow_any_pace(monkeypatch)
