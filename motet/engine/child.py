"""Starts motet's child processes, the engine and the workers, so that none outlives its parent.

A child's standard input is a pipe that only its parent holds open. The kernel closes it however
the parent ends, even by SIGKILL, and a thread in the child that waits for that ends the child.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
import weakref
from collections.abc import Mapping
from importlib import import_module
from io import FileIO
from threading import Thread
from types import ModuleType
from typing import Self

from motet.errors import refuse_windows

COMMAND = (sys.executable, "-P", "-m", __spec__.name)

_lifelines: weakref.WeakSet[FileIO] = weakref.WeakSet()


def _close_lifelines() -> None:
    """A fork of a program that uses the library must not keep that program's engine alive."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_close_lifelines)


class Child:
    """A running child. `socket` is the parent's end of the socket that joins the two."""

    def __init__(
        self, process: asyncio.subprocess.Process, connection: socket.socket, lifeline: int
    ) -> None:
        self.pid = process.pid
        self.socket = connection
        self._process = process
        self._lifeline = FileIO(lifeline, "w")
        _lifelines.add(self._lifeline)

    @classmethod
    async def start(
        cls, module: str, settings: object, env: Mapping[str, str] | None = None
    ) -> Self:
        """Run `module.main(socket, settings)` in a new interpreter. `env` adds variables."""
        refuse_windows()
        ours, theirs = socket.socketpair()
        stdin, lifeline = os.pipe()
        try:
            os.write(lifeline, pickle.dumps(settings))  # not an argument, which `ps` would show
            process = await asyncio.create_subprocess_exec(
                *(*COMMAND, module, str(theirs.fileno())),
                stdin=stdin,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(env or {})},
            )
        except BaseException:
            ours.close()
            os.close(lifeline)
            raise
        finally:
            theirs.close()
            os.close(stdin)
        return cls(process, ours, lifeline)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def wait(self) -> str:
        """Wait until it has ended, and return words that say how, such as 'with status 1'."""
        status = await self._process.wait()
        self._lifeline.close()
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"with status {status}{hint}"


def main() -> None:
    """Run in the child: read the settings from `Child.start`, and call the module's `main`."""
    # Ctrl-C and service managers signal every process. The parent drains, and then ends us.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    settings = pickle.load(sys.stdin.buffer)
    Thread(target=_exit_with_parent, daemon=True).start()
    module, descriptor = sys.argv[1:]
    _import_for_good(module).main(socket.socket(fileno=int(descriptor)), settings)


def _import_for_good(name: str) -> ModuleType:
    """Import a module out of the garbage collector's sight, since its objects never die.

    Collections would take a tenth of the time of importing torch.
    """
    gc.disable()
    module = import_module(name)
    gc.freeze()
    gc.enable()
    return module


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
