"""Runs other people's programs on the files in docker/."""

import contextlib
import socket
import subprocess
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def run(*command, **options):
    """Its output, if it succeeds."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout}{result.stderr}"
    return result.stdout


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(client, path):
    with contextlib.suppress(httpx.ConnectError):
        return client.get(path).status_code == 200
