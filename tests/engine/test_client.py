"""The handle that the library uses, with a real engine process."""

import logging

import numpy as np
import pytest

from motet.engine.client import Engine
from motet.engine.settings import Settings
from motet.errors import RequestError
from tests.servers import FIXTURES


@pytest.mark.slow
async def test_it_starts_again_after_close_and_its_log_reaches_the_host(caplog):
    engine = Engine(Settings(str(FIXTURES / "qwen3-tts/base-0b6"), max_streams=1))
    clip = np.sin(np.arange(24_000, dtype=np.float32))
    await engine.start()
    first = await engine.encode("a", clip)
    await engine.close()
    with pytest.raises(RequestError, match="closed"):
        await engine.encode("a", clip)
    await engine.start()
    try:
        assert (await engine.encode("a", clip)).clip.codes.tolist() == first.clip.codes.tolist()
        with pytest.raises(RequestError, match="could not be encoded"):
            await engine.encode("b", np.zeros((2, 3, 4), np.float32))
        assert [(r.name, r.levelno) for r in caplog.records] == [("motet", logging.ERROR)]
        assert "Traceback" in caplog.text
    finally:
        await engine.close()
