"""A speech server that makes no speech: the request's `plan` field says what it sends and when.

Run it to see how much load the client can apply: `python -m tests.bench.stub PORT`.
"""

import asyncio
import contextlib
import json
import re
import sys
import threading

import numpy as np
import uvloop

TONE = (8000 * np.sin(np.arange(480_000) * 0.2)).astype("<i2").tobytes()
FRAME = 3840  # bytes in 80 ms at 24 kHz


class Stub:
    """Serves on a thread of its own, and keeps the requests that it got."""

    def __init__(self, port=0, keep=True):
        self.requests = [] if keep else None
        self.connections = 0
        self._served = 0
        self._loop = uvloop.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", port, reuse_port=True, backlog=4096)
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self.thread.start()

    def close(self):
        async def stop():
            self._server.close()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self.thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        with (
            contextlib.closing(writer),
            contextlib.suppress(asyncio.IncompleteReadError, ConnectionError),
        ):
            while not writer.is_closing():
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = int(re.search(r"Content-Length: (\d+)", head)[1])
                body = json.loads(await reader.readexactly(length))
                if self.requests is not None:
                    self.requests.append((head, body))
                await self._answer(body, writer)

    async def _answer(self, body, writer):
        plans = body.get("plans", [body.get("plan", {})])
        plan = plans[self._served % len(plans)]
        self._served += 1
        if status := plan.get("status"):
            writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 7\r\n\r\nplanted" % status)
            return
        chunked = not plan.get("until_close")
        headers = {"Content-Type": "audio/pcm"} | plan.get("headers", {})
        headers |= {"Transfer-Encoding": "chunked"} if chunked else {"Connection": "close"}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        writer.write(f"HTTP/1.1 200 OK\r\n{head}\r\n".encode())
        whole = [("tone", FRAME * body.get("max_new_tokens", 10))]
        for action, value in plan.get("steps", whole):
            if action == "wait":
                await asyncio.sleep(value)
            elif action == "drop":
                writer.close()
                return
            else:
                make = {"tone": lambda size: TONE[:size], "silence": bytes, "hex": bytes.fromhex}
                data = make[action](value)
                writer.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
        if chunked:
            writer.write(b"0\r\n\r\n")
        else:
            writer.close()


if __name__ == "__main__":
    Stub(int(sys.argv[1]), keep=False).thread.join()
