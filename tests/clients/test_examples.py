"""Every file in examples/ runs as it is, and says what it should."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.*"))
TEXT = "Please remember to water the plants before you leave."


class Chat(BaseHTTPRequestHandler):
    """An LLM whose every answer is TEXT, in pieces that cut through words."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for start in range(0, len(TEXT), 3):
            delta = {"content": TEXT[start : start + 3]}
            chunk = {"id": "answer", "choices": [{"index": 0, "delta": delta}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


@pytest.fixture(scope="module")
def llm():
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"LLM_URL": f"http://127.0.0.1:{server.server_port}/v1", "LLM_MODEL": "any"}
        server.shutdown()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_speaks(speaking, key, llm, run, check_says, tmp_path, example):
    run(example, "What must I do?", MOTET_URL=speaking.url, MOTET_API_KEY=key, **llm)
    (file,) = tmp_path.glob("speech.*")
    check_says(file, TEXT)
