import logging
import os
import re
import select

from motet.server import logs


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
