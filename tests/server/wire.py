"""Clients that behave badly on purpose, and ways to look at a server from outside."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys

KEY = "s3cret-k3y"
ENDLESS = {"input": "On and on.", "raw": True, "response_format": "pcm"}
"""Of the endless checkpoint, this never stops by itself."""


def error_of(response):
    """Status, code and param, once the body is known to have the one shape."""
    body = response.json()
    assert body.keys() == {"error"}
    error = body["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == (
        "server_error" if response.status_code >= 500 else "invalid_request_error"
    )
    assert error["message"]
    assert response.headers["x-request-id"]
    return response.status_code, error["code"], error["param"]


def events_of(body):
    *events, rest = body.decode().split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Caller:
    """Posts at once, and reads only when told to. Its small window soon backs the server up."""

    def __init__(self, server, body):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        self.socket.settimeout(server.http.timeout.read)
        self.socket.connect(server.address)
        self._connection = http.client.HTTPConnection(*server.address)
        self._connection.sock = self.socket
        self._response = None
        headers = {"authorization": server.http.headers.get("authorization", "")}
        self._connection.request("POST", "/v1/audio/speech", json.dumps(body), headers)

    @property
    def response(self):
        self._response = self._response or self._connection.getresponse()
        return self._response

    def close(self):
        self._connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def children(server, module):
    command = ["pgrep", "-P", str(server.process.pid), "-f", module]
    return [int(pid) for pid in subprocess.run(command, capture_output=True).stdout.split()]


def engine_pid(server):
    """The engine's process, or None while there is none."""
    return next(iter(children(server, "motet.engine.core.process")), None)


def worker_pids(server):
    return children(server, "motet.server.processes.worker")


@contextlib.contextmanager
def engine_frozen(server):
    pid = engine_pid(server)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def impatient(in_engine=(), **limits):
    """A `command` for `start_server`, with shorter waits than those that ship, in every process.

    `in_engine` holds more statements, which only the engine's process runs.
    """
    lines = [
        "import motet.server.limits as limits, motet.server.processes.handle as handle",
        "from motet.engine import child, client, host",
        *(f"{name.replace('__', '.')} = {seconds}" for name, seconds in limits.items()),
    ]
    own = [f"if 'engine' in sys.argv[1]: {statement}" for statement in in_engine]
    child = (sys.executable, "-c", "\n".join(["import sys", *lines, *own, "child.main()"]))
    lines += [f"child.COMMAND = {child!r}", "from motet.cli import main", "main()"]
    return "-c", "\n".join(lines)
