"""A speech server that makes no speech: the request's `plan` field says what it sends and when.

It answers OpenAI's speech route and the three sockets. Run it to see how much load the client can
apply: `python -m tests.bench.stub PORT`.
"""

import asyncio
import base64
import contextlib
import json
import re
import sys
import threading

import numpy as np
import uvloop
from websockets.frames import Opcode
from websockets.server import ServerProtocol

from tests.bench.streams import encoded

TONE = (8000 * np.sin(np.arange(480_000) * 0.2)).astype("<i2").tobytes()
FRAME = 3840  # bytes in 80 ms at 24 kHz
CHUNKS = 8


def audio_steps(fields, text):
    """Without a plan, the forced length is sent at once, in as many chunks as motet would send."""
    frames = round(len(text) * fields.get("frames_per_character", 0))
    frames = frames or fields.get("max_new_tokens", 10)
    format = fields.get("response_format", "pcm")
    if format == "pcm":
        data = TONE[: FRAME * frames]
    else:
        data = encoded(format, 8000 if format == "mulaw" else 24_000, frames * 0.08)
    size = len(data) // (2 * CHUNKS) * 2 + 2
    return [("bytes", data[start : start + size]) for start in range(0, len(data), size)]


async def audio(plan, fields, text):
    """Yield the plan's pieces of audio, each at its time. None means to hang up."""
    for action, value in plan["steps"] if "steps" in plan else audio_steps(fields, text):
        if action == "wait":
            await asyncio.sleep(value)
        elif action == "drop":
            yield None
        else:
            make = {"tone": lambda size: TONE[:size], "silence": bytes, "hex": bytes.fromhex}
            yield make.get(action, bytes)(value)


def b64(data):
    return base64.b64encode(data).decode()


class Stub:
    """Serves on a thread of its own, and keeps the requests and the messages that it got."""

    def __init__(self, port=0, keep=True):
        self.requests = [] if keep else None
        self.messages = [] if keep else None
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
                if "Upgrade: websocket" in head:
                    await Socket(self, writer).serve(head, reader)
                    return
                if head.startswith("GET"):  # a probe, or the metrics: 1,250 frames at each reading
                    self._served += 1250
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\nmotet_frames_total %d\n" % self._served)
                    return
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
        chunked, events = not plan.get("until_close"), body.get("stream_format") == "sse"
        headers = {"Content-Type": "text/event-stream" if events else "audio/pcm"}
        headers |= plan.get("headers", {})
        headers |= {"Transfer-Encoding": "chunked"} if chunked else {"Connection": "close"}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        writer.write(f"HTTP/1.1 200 OK\r\n{head}\r\n".encode())
        async for data in audio(plan, body, body["input"]):
            if data is None or writer.is_closing():
                writer.close()
                return
            if events:
                data = f'data: {{"type":"speech.audio.delta","audio":"{b64(data)}"}}\n\n'.encode()
            writer.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
        if chunked:
            writer.write(b"0\r\n\r\n")
        else:
            writer.close()


class Socket:
    """A plan with `error` gets that code after its steps, and one with `no_times` no word times."""

    def __init__(self, stub, writer):
        self._stub, self._writer = stub, writer
        self._protocol = ServerProtocol(max_size=None)
        self._fields, self._text, self._responses = {}, "", 0

    async def serve(self, head, reader):
        protocol = self._protocol
        protocol.receive_data(head.encode())
        (request,) = protocol.events_received()
        refused = "Bearer wrong" in head
        protocol.send_response(protocol.reject(401, "No.") if refused else protocol.accept(request))
        self._flush()
        handle = {"stream": self._stream, "realtime": self._realtime, "websocket": self._cartesia}
        while data := await reader.read(1 << 16):
            protocol.receive_data(data)
            for frame in protocol.events_received():
                if frame.opcode is Opcode.TEXT:
                    message = json.loads(bytes(frame.data))
                    if self._stub.messages is not None:
                        self._stub.messages.append(message)
                    await handle[request.path.rpartition("/")[2]](message)

    @property
    def _plan(self):
        return self._fields.get("plan", {})

    def _audio(self):
        text, self._text = self._text.strip(), ""
        return audio(self._plan, self._fields, text)

    def _send(self, **message):
        self._protocol.send_text(json.dumps(message).encode())
        self._flush()

    def _flush(self):
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._protocol.data_to_send()))

    async def _stream(self, message):
        if message["type"] == "session.config":
            self._fields = message
        self._text += message.get("text", "")
        if message["type"] == "input.done":
            self._send(type="audio.start", sample_rate=24_000)
            async for data in self._audio():
                self._protocol.send_binary(data)
                self._flush()
            if code := self._plan.get("error"):
                self._send(type="error", code=code, message="planted")
            self._send(type="session.done")

    async def _realtime(self, message):
        if message["type"] == "session.update":
            self._fields = message["session"]["motet"]
        elif message["type"] == "conversation.item.create":
            self._text += message["item"]["content"][0]["text"] + "\n"
            self._send(type="conversation.item.added", item=message["item"])
            self._send(type="conversation.item.done", item=message["item"])
        else:
            self._responses += 1
            id = f"resp_{self._responses}"
            self._send(type="response.created", response={"id": id})
            async for data in self._audio():
                self._send(type="response.output_audio.delta", response_id=id, delta=b64(data))
            code = self._plan.get("error")
            details = {"error": {"code": code, "message": "planted"}}
            status = "failed" if code else "incomplete"
            response = {"id": id, "status": status, "status_details": details}
            self._send(type="response.done", response=response)

    async def _cartesia(self, message):
        self._fields = message.get("motet", self._fields)
        self._text += message["transcript"]
        if not message["continue"]:
            async for data in self._audio():
                self._send(type="chunk", data=b64(data))
            if code := self._plan.get("error"):
                status = 503 if code == "overloaded" else 400
                self._send(type="error", status_code=status, error_code=code, message="planted")
                return
            if not self._plan.get("no_times"):
                self._send(type="timestamps")
            self._send(type="done")


if __name__ == "__main__":
    Stub(int(sys.argv[1]), keep=False).thread.join()
