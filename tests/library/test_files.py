import os
from pathlib import Path

import pytest

from motet.errors import MotetError
from motet.library import files

CLEAN = "“Where is the café?” he asked.\n"


def read(data, encoding="utf-8"):
    return files.decode_text(data, encoding, "book.txt")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "gb18030"])
def test_another_encoding_is_refused_with_the_way_out_and_read_when_named(encoding):
    with pytest.raises(MotetError, match=r"book\.txt .*not.* UTF-8.*--encoding"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding) == read(CLEAN.encode())


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "out.wav"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [found.read_bytes() for found in tmp_path.iterdir()] == [b"old"]


def test_a_file_has_no_name_until_it_is_complete_and_keeps_the_old_one_s_mode(tmp_path):
    path = tmp_path / "out.wav"
    path.touch(0o600)
    with files.replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert list(tmp_path.iterdir()) == [path]  # all that a kill would leave
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_read_only_file_is_not_replaced(tmp_path):
    (path := tmp_path / "out.wav").touch(0o400)
    with pytest.raises(MotetError, match="read-only"), files.replacing(path):
        pass


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_is_explained():
    with pytest.raises(MotetError, match="No space"), files.replacing(Path("/dev/full")) as file:
        file.write(b"audio")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with files.replacing(path) as file:
            file.write(b"audio")
        assert (reader.read(), path.is_fifo()) == (b"audio", True)
