import fcntl
import logging
import os
import re
import select
import subprocess
import sys

import httpx
import pytest

from motet.server import logs
from tests.servers import PATIENCE, TINY


def test_a_log_that_nobody_reads_blocks_nothing_and_counts_what_it_drops(monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNWRITTEN_BYTES", 10_000)
    reading, writing = os.pipe()
    handler = logs.BackgroundHandler(writing)
    for number in range(5000):  # 500 kB, where a pipe holds 64 kB
        handler.handle(logging.makeLogRecord({"msg": f"{number:099}"}))

    kept, dropped = [], 0
    with os.fdopen(reading) as pipe:
        while len(kept) + dropped < 5000:
            line = pipe.readline()
            if report := re.match(r"Dropped (\d+) log lines", line):
                dropped += int(report[1])
            else:
                kept.append(int(line))
    os.close(writing)
    assert kept == sorted(set(kept))
    assert 100 <= len(kept) < 1000


def test_writes_are_whole_lines_that_a_shared_pipe_keeps_together():
    lines = [b"x" * length + b"\n" for length in range(300)]
    pieces = list(logs._atomic_pieces(lines))
    assert b"".join(pieces) == b"".join(lines)
    assert all(piece.endswith(b"\n") and len(piece) <= select.PIPE_BUF for piece in pieces)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="shrinks a pipe")
def test_a_server_whose_log_is_not_read_answers_and_stops(tmp_path):
    command = [sys.executable, "-m", "motet", "serve", TINY, "--port", "0"]
    server = subprocess.Popen([*command, "--voices-dir", tmp_path], stderr=subprocess.PIPE)
    try:
        ready = next(line for line in server.stderr if b"Ready" in line)
        fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
        url = re.search(r"http://\S+", ready.decode())[0]
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
            for _ in range(200):  # 25 kB of log lines
                assert client.post("/v1/audio/speech", json={}).status_code == 400
            assert client.get("/live").status_code == 200
        server.terminate()
        assert server.wait(PATIENCE) == 0
    finally:
        server.kill()
        server.communicate()
