"""What would hold up the front end's one loop under a flood: garbage, and a queue to connect."""

import asyncio
import contextlib
import signal
import socket

import httpx
import uvloop

from motet.server.listener import accept_sockets, listen
from tests.servers import TINY, start_server

COUNTS_GARBAGE = """
import gc, itertools, signal, sys
from motet.cli import main
rounds = itertools.count()
gc.disable()
report = lambda *_: print(f"garbage {next(rounds)}: {gc.collect()}.", file=sys.stderr)
signal.signal(signal.SIGUSR1, report)
main()
"""


def test_requests_and_their_connections_leave_nothing_to_the_collector():
    served = {"input": "Hello.", "response_format": "pcm", "raw": True, "max_new_tokens": 3}
    unknown_voice = served | {"voice": "nobody"}
    with start_server(TINY, command=("-c", COUNTS_GARBAGE)) as server:
        for round in range(2):  # the first clears what starting up has left
            for body, status in [(served, 200), (unknown_voice, 400)] * 10:
                url = f"{server.url}/v1/audio/speech"
                assert httpx.post(url, json=body, trust_env=False).status_code == status
            server.process.send_signal(signal.SIGUSR1)
            garbage = int(server.wait_for_log(rf"garbage {round}: (\d+)\.")[1])
    assert garbage == 0


def test_a_burst_of_connections_is_accepted_in_a_few_turns_of_the_loop():
    accepted = []

    class Door(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)
            transport.close()

    async def burst(stack):
        listener = listen("127.0.0.1", 0)
        for door in accept_sockets(listener):
            server = await asyncio.get_running_loop().create_server(Door, sock=door)
            stack.callback(server.close)
        for _ in range(64):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        for _ in range(8):
            await asyncio.sleep(0)

    async def main():
        with contextlib.ExitStack() as stack:
            await burst(stack)

    uvloop.run(main())
    assert len(accepted) == 64
