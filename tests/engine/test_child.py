import os
import signal
import subprocess
import sys

from tests.server.wire import is_running
from tests.servers import eventually

CHILD = """
def main(connection, settings):
    connection.send(settings)
    while True:  # It never looks at its socket, like an engine that is loading.
        pass
"""
PARENT = """
import asyncio, os, signal
from motet.engine.child import Child

async def main():
    child = await Child.start("busy", b"!")
    assert child.socket.recv(1) == b"!"
    if fork := os.fork():
        print(child.pid, fork, flush=True)
    signal.pause()

asyncio.run(main())
"""


def test_a_busy_child_ends_with_its_killed_parent_though_a_fork_lives_on(tmp_path):
    (tmp_path / "busy.py").write_text(CHILD)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-c", PARENT],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
    ) as parent:
        child, fork = map(int, parent.stdout.readline().split())
        try:
            parent.kill()
            eventually(lambda: not is_running(child), "the child has gone")
            assert is_running(fork)
        finally:
            os.kill(fork, signal.SIGKILL)
