"""A batch's real engine and workers."""

import asyncio
import errno

import pytest
import soundfile

from motet.engine.child import Child
from motet.engine.settings import Settings
from motet.errors import MotetError, RequestError, StartupError
from motet.library.batch import pool
from motet.library.batch.rows import BatchOptions, Row
from tests.servers import TINY

pytestmark = pytest.mark.slow


@pytest.fixture
def children(monkeypatch):
    """The processes that have been started: the engine, and then two workers."""
    started, start = [], Child.start

    async def start_and_note(*arguments):
        started.append(await start(*arguments))
        return started[-1]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(Child, "start", start_and_note)
    monkeypatch.setattr(pool, "useful_workers", lambda *_: 2)
    return started


def pool_of(folder, **settings):
    defaults = {"max_new_tokens": 4, "response_format": "wav"}
    settings = Settings(str(TINY), max_streams=4, **settings)
    return pool.WorkerPool(BatchOptions(defaults, folder, settings, None))


def row(**fields):
    return Row(1, "a", characters=6, fields={"input": "Hello.", **fields})


async def test_workers_write_whole_files_and_their_errors_reach_the_batch(children, tmp_path):
    async with pool_of(tmp_path) as workers:
        formats = ["wav", "flac", "wav", "flac"]
        paths = [tmp_path / f"{index}.{format}" for index, format in enumerate(formats)]
        rows = [row(response_format=format) for format in formats]
        takes = await asyncio.gather(*map(workers.save, rows, paths))
        for path, format, take in zip(paths, formats, takes, strict=True):
            info = soundfile.info(path)
            assert info.format == format.upper()
            assert info.duration == pytest.approx(take["seconds"], abs=0.001)

        for bad, cause in (({"voice": "nobody"}, "nobody"), ({"ref_audio": "gone.wav"}, "gone")):
            with pytest.raises(RequestError, match=cause):
                await workers.save(row(**bad), tmp_path / "bad.wav")
        with pytest.raises(FileNotFoundError) as raised:
            await workers.save(row(), tmp_path / "no folder" / "a.wav")
        assert raised.value.errno == errno.ENOENT

        children[2].kill()
        saves = (workers.save(row(), path) for path in paths[:2])
        kept, lost = await asyncio.gather(*saves, return_exceptions=True)
        assert (kept["seconds"] > 0, type(lost)) == (True, MotetError)
        assert "Run the batch again" in str(lost)
    for child in children:
        assert "with status" in await child.wait()


async def test_a_model_that_cannot_start_leaves_no_process(children, tmp_path):
    with pytest.raises(StartupError, match="fp8"):
        await pool_of(tmp_path, device="cpu", quantize="fp8").__aenter__()
    for child in children:
        assert "with status" in await child.wait()
