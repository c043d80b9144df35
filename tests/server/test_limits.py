"""Input past a limit is refused while it is read, under a cap on the front end's memory."""

import base64
import io
import json
import resource
import socket
import sys
import wave

import av
import numpy as np
import pytest
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect
from websockets.uri import parse_uri

from motet.errors import RequestError
from motet.server.bodies import parse_json
from tests.server.wire import error_of, worker_pids
from tests.servers import FIXTURES

MIB = 1 << 20
HEADROOM = 192 * MIB
SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"
SHORT = {"input": "Hi.", "raw": True, "max_new_tokens": 2, "response_format": "pcm"}


@pytest.fixture
def capped(servers):
    """Its front end may allocate only a little more than it has."""
    if sys.platform != "linux":
        pytest.skip("caps another process's memory")
    server = servers(FIXTURES / "qwen3-tts/base-0b6")
    fine = SHORT | {"ref_audio": data_uri(wav(2))}
    assert server.speak(**fine).is_success
    (pid,) = worker_pids(server)
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    size = int(server.metric("process_virtual_memory_bytes"))
    resident = server.metric("process_resident_memory_bytes")
    resource.prlimit(pid, resource.RLIMIT_AS, (size + HEADROOM, before[1]))
    try:
        yield server
        assert server.speak(**fine).is_success
        assert server.metric("process_resident_memory_bytes") < resident + HEADROOM
        assert "Traceback" not in server.log()
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)


def wav(seconds, rate=8000):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((8000 * np.sin(np.arange(seconds * rate) / 9)).astype("<i2").tobytes())
    return file.getvalue()


def hours_of_flac(hours):
    file = io.BytesIO()
    with av.open(file, "w", "flac") as container:
        stream = container.add_stream("flac", 8000, {"frame_size": "65535"}, layout="mono")
        minute = av.AudioFrame.from_ndarray(np.full((1, 480_000), 999, np.int16), "s16", "mono")
        minute.sample_rate = 8000
        for frame in [minute] * (60 * hours) + [None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def data_uri(file):
    return "data:audio/wav;base64," + base64.b64encode(file).decode()


@pytest.mark.parametrize("path", [SPEECH, VOICES])
def test_a_declared_size_is_refused_before_any_byte_of_it(tiny_server, path):
    head = f"POST {path} HTTP/1.1\r\ncontent-type: multipart/form-data; boundary=x\r\n"
    with socket.create_connection(tiny_server.address) as caller:
        caller.sendall(f"{head}content-length: {16 * MIB + 1}\r\n\r\n".encode())
        assert caller.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_exactly_the_limit_is_served(tiny_server):
    body = json.dumps(SHORT).encode().ljust(16 * MIB)
    assert tiny_server.http.post(SPEECH, content=body).status_code == 200


@pytest.mark.parametrize(
    ("opcode", "size", "code"),
    [(Opcode.BINARY, 17 * MIB, 1009), (Opcode.TEXT, 1, 1007), (Opcode.CONT, 1, 1002)],
)
def test_a_socket_that_is_still_sending_gets_its_close_code(tiny_server, opcode, size, code):
    client = ClientProtocol(parse_uri(tiny_server.ws_url + SPEECH + "/stream"))
    client.send_request(client.connect())
    frames = [Frame(opcode, b"\xff" * size), Frame(Opcode.PING, b"")]
    frames += [Frame(Opcode.TEXT, b" " * MIB)] * 16
    with socket.create_connection(tiny_server.address, timeout=30) as caller:
        caller.sendall(b"".join(client.data_to_send()))
        client.receive_data(caller.recv(MIB))
        caller.sendall(b"".join(frame.serialize(mask=True) for frame in frames))
        while received := caller.recv(MIB):
            client.receive_data(received)
    assert client.close_rcvd.code == code


def test_commas_in_a_text_are_not_values():
    assert len(parse_json(json.dumps({"input": 'a, "b", {[' * 60_000}))["input"]) == 600_000
    for crowded in ({"a": [0] * 60_000}, {"a": [""] * 200_000}, {"a": [[[[[]]]]] * 20_000}):
        with pytest.raises(RequestError, match="values"):
            parse_json(json.dumps(crowded))


@pytest.mark.slow
@pytest.mark.parametrize("path", [SPEECH, VOICES])
def test_an_undeclared_size_is_refused_while_it_comes(capped, path):
    def half_a_gigabyte():
        yield b'--x\r\ncontent-disposition: form-data; name="audio_sample"; filename="a"\r\n\r\n'
        yield from [bytes(MIB)] * 512

    headers = {"content-type": "multipart/form-data; boundary=x"}
    response = capped.http.post(path, content=half_a_gigabyte(), headers=headers)
    assert error_of(response) == (413, "payload_too_large", None)


@pytest.mark.slow
def test_a_request_head_has_a_limit_too(capped):
    with socket.create_connection(capped.address) as caller, pytest.raises(ConnectionError):
        caller.sendall(b"GET /health HTTP/1.1\r\nx: ")
        for _ in range(512):
            caller.sendall(b"a" * MIB)


@pytest.mark.slow
def test_texts_and_values_past_their_limits(capped):
    long = "word, " * (2 * MIB)
    assert error_of(capped.speak(long)) == (400, "input_too_long", "input")
    for field in ("instructions", "ref_text", "voice", "language"):
        assert error_of(capped.speak(**{field: long})) == (400, "invalid_value", field)
    response = capped.http.post(SPEECH, content=b'{"a":[' + b"{}," * (5 * MIB) + b"{}]}")
    assert error_of(response) == (413, "payload_too_large", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: wav(31), lambda: wav(29, 192_000), lambda: hours_of_flac(5)]
)
def test_clips_past_their_limits(capped, make):
    clip = make()
    assert error_of(capped.speak(ref_audio=data_uri(clip))) == (400, "invalid_audio", "ref_audio")
    upload = capped.http.post(VOICES, data={"name": "big"}, files={"audio_sample": clip})
    assert error_of(upload) == (400, "invalid_audio", "audio_sample")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/audio/speech/stream", "/v1/realtime"])
def test_a_socket_message_past_the_limit_closes_with_1009(capped, path):
    with connect(capped.ws_url + path, proxy=None) as ws, pytest.raises(ConnectionClosed) as closed:
        ws.send(" " * MIB for _ in range(17))
        while True:
            ws.recv()
    assert closed.value.rcvd.code == 1009


@pytest.mark.slow
def test_a_clip_is_never_fetched_or_opened(capped):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        bait.setblocking(False)
        clip = FIXTURES / "qwen3-tts/clips/a.wav"
        for address in (f"http://127.0.0.1:{bait.getsockname()[1]}/a", str(clip), clip.as_uri()):
            status, _, param = error_of(capped.speak(ref_audio=address))
            assert (status, param) == (400, "ref_audio")
        with pytest.raises(BlockingIOError):
            bait.accept()
