"""Real `motet serve` processes on free loopback ports, shared by the whole session."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

FIXTURES = Path(__file__).parent / "fixtures"
TINY = FIXTURES / "qwen3-tts/custom-1b7"
PATIENCE = 300  # seconds; no test is about speed


def eventually(condition, what):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_path, voices_dir, api_key):
        self.process = process
        self.voices_dir = voices_dir
        self._log_path = log_path
        listening = self.wait_for_log(r"http://(127\.0\.0\.\d+):(\d+)\s")
        self.address = listening[1], int(listening[2])
        self.url = listening[0].strip()
        self.ws_url = self.url.replace("http", "ws")
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
        )

    def speak(self, input="Hello there.", **fields):
        body = {"input": input, "response_format": "pcm", **fields}
        return self.http.post("/v1/audio/speech", json=body)

    def metric(self, name, **labels):
        """The sum of the samples of `motet_NAME` that have these labels."""
        name = "motet_" + name.removeprefix("motet_")
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, f"the server ended:\n{self.log()}"
            return match

        return eventually(found, f"the log has {pattern}")

    def wait_ready(self):
        self.wait_for_log("Ready")

    def wait_idle(self):
        """Until no request is open, and the engine holds nothing for one."""
        gauges = ["requests_open", "streams_running", "queue_depth", "kv_tokens_used"]
        eventually(lambda: not any(map(self.metric, gauges)), "the server is idle")


@contextlib.contextmanager
def start_server(model, *flags, env=None, ready=True, command=("-m", "motet")):
    """A server of one's own. `MOTET_DEVICE`, `MOTET_DTYPE` and the like pass through to it."""
    flags = [str(flag) for flag in flags]
    given = dict(itertools.pairwise(flags))
    with tempfile.TemporaryDirectory(prefix="motet-") as folder:
        log_path = Path(folder, "log")
        own = {"MOTET_HOST": "127.0.0.1", "MOTET_PORT": "0", "MOTET_VOICES_DIR": f"{folder}/voices"}
        env = {"OMP_NUM_THREADS": "1", **os.environ, "HF_HUB_OFFLINE": "1", **own, **(env or {})}
        with log_path.open("w") as log:
            arguments = [sys.executable, *command, "serve", str(model), *flags]
            process = subprocess.Popen(arguments, env=env, stdout=log, stderr=log)
        try:
            voices_dir = Path(given.get("--voices-dir", env["MOTET_VOICES_DIR"]))
            api_key = given.get("--api-key", env.get("MOTET_API_KEY"))
            server = Server(process, log_path, voices_dir, api_key)
            with server.http:
                if ready:
                    server.wait_ready()
                yield server
        finally:
            process.kill()  # the engine follows when its socket closes
            process.wait()


@pytest.fixture(scope="session")
def servers():
    """`servers(model, *flags)` starts that server once. Leave it as you found it."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(model, *flags):
            key = tuple(map(str, (model, *flags)))
            if key not in started:
                started[key] = stack.enter_context(start_server(*key))
            return started[key]

        yield get


@pytest.fixture(scope="session")
def demo_server(servers):
    """Really speaks."""
    return servers("demo")


@pytest.fixture(scope="session")
def tiny_server(servers):
    """Qwen CustomVoice with random weights: quick, and only noise."""
    return servers(TINY)
