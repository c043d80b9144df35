"""Every kind of flood at once, against one worker whose memory is capped at its stated bound."""

import base64
import contextlib
import io
import json
import re
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
from websockets.frames import Frame, Opcode

from motet.server import limits
from tests.server import autopilot
from tests.server.wire import ENDLESS, KEY, Caller
from tests.servers import PATIENCE, start_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MIB = 1 << 20
BOUND = 1536 * MIB
"""What docs/operations.md says that clients' input can add to a worker."""
BYTES_A_SECOND = 48_000
LEAD_SECONDS = 5
"""The listener's buffer. A busy test machine can hold up any process for a few seconds."""

AUTHORIZATION = f"Authorization: Bearer {KEY}\r\n"
HANDSHAKE = (
    "GET /v1/audio/speech/stream HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
    "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    f"Sec-WebSocket-Key: {'A' * 22}==\r\n{AUTHORIZATION}\r\n"
).encode()


def clip(seconds, rate, format):
    file = io.BytesIO()
    tone = 0.3 * np.sign(np.sin(np.arange(seconds * rate) * 600 / rate))
    soundfile.write(file, tone, rate, "PCM_16", format=format)
    return file.getvalue()


def data_uri(file):
    return "data:audio/wav;base64," + base64.b64encode(file).decode()


def post(body, missing=0):
    head = f"POST /v1/audio/speech HTTP/1.1\r\nContent-Length: {len(body) + missing}\r\n"
    return f"{head}{AUTHORIZATION}\r\n".encode() + body


def frame(type, **fields):
    return Frame(Opcode.TEXT, json.dumps({"type": type, **fields}).encode()).serialize(mask=True)


def floods():
    """Give how many clients each flood has, and the pieces that each sends. None of them reads."""
    voice = data_uri(clip(2, 8000, "WAV"))
    padding = "\N{GRINNING FACE}" + " " * 12 * MIB  # Python needs four bytes for each character
    speaking = frame("session.config", raw=True)
    speaking += frame("input.text", text="On and on.") + frame("input.done")

    def request(**fields):
        return post(json.dumps(ENDLESS | fields).encode())

    return {
        "heads": (5000, [b"GET /health HTTP/1.1\r\n" + (b"a:" + b"b" * 250 + b"\r\n") * 127]),
        "endless heads": (60, [b"GET /health HTTP/1.1\r\n" + b"aa:bb\r\n" * 148_000]),
        "bodies": (100, [post(bytes(16 * MIB - 1), missing=1)]),
        "wide strings": (30, [request(ref_audio=voice, padding=padding)]),
        "large clips": (30, [request(ref_audio=data_uri(clip(29, 176_400, "WAV")))]),
        "dense clips": (12, [request(ref_audio=data_uri(clip(30, 655_350, "FLAC")))]),
        "messages": (80, [HANDSHAKE, frame("input.text", text=" " * 15 * MIB)[:-1]]),
        "unread replies": (4, [HANDSHAKE, frame("session.config"), frame("?") * 20_000]),
        "stalled sockets": (6, [HANDSHAKE, speaking]),
    }


def flood(server, stack, clients, pieces):
    for _ in range(clients):
        client = stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(PATIENCE)
        client.connect(server.address)
        with contextlib.suppress(ConnectionError):  # the server may push it out
            for piece in pieces:
                client.sendall(piece)
                if piece is HANDSHAKE:
                    assert client.recv(4096).startswith(b"HTTP/1.1 101")


def listen(caller, playing, done):
    """Read like a player with a small buffer. Return the least audio that it ever had in hand."""
    seconds = len(caller.response.read(LEAD_SECONDS * BYTES_A_SECOND)) / BYTES_A_SECOND
    began, least = time.monotonic(), seconds
    playing.set()
    while not done.wait(max(0, seconds - LEAD_SECONDS - (time.monotonic() - began))):
        audio = caller.response.read(BYTES_A_SECOND // 10)
        assert audio, "the listener's stream has ended"
        least = min(least, seconds - (time.monotonic() - began))
        seconds += len(audio) / BYTES_A_SECOND
    return least


def memory(pid, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_a_worker_stays_within_its_bound_and_its_listener_has_no_gap():
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if files < 2 * limits.MAX_CONNECTIONS:
        pytest.skip("needs more open files than this machine allows")
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    planned = floods().values()
    playing, done = threading.Event(), threading.Event()
    with (
        start_server("demo", env={"MOTET_API_KEY": KEY}, command=autopilot.COMMAND) as server,
        Caller(server, ENDLESS) as listener,
        ThreadPoolExecutor(len(planned) + 1) as threads,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(done.set)
        listening = threads.submit(listen, listener, playing, done)
        assert playing.wait(PATIENCE)
        worker = server.process.pid
        resident = memory(worker, "VmRSS")
        cap = memory(worker, "VmData") + BOUND
        resource.prlimit(worker, resource.RLIMIT_DATA, (cap, cap))

        for sending in [threads.submit(flood, server, stack, *plan) for plan in planned]:
            sending.result()
        # Every client is still there, and a small request gets past them all.
        assert server.speak(raw=True, max_new_tokens=2).status_code == 200
        growth = memory(worker, "VmHWM") - resident
        done.set()
        least = listening.result()
        print(f"The worker grew by {growth >> 20} MiB. The listener kept {least:.1f} s in hand.")
        assert limits.SHARED_INPUT_BYTES < growth < BOUND
        assert least > 0
        assert "Traceback" not in (log := server.log()), log[log.find("Traceback") :][:5000]
