"""A page in real Chromium, and a relay that lets a test break its connection to a real server."""

import asyncio
import contextlib
import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.servers import PATIENCE

FLAGS = [
    "--disable-quic",
    "--use-fake-device-for-media-stream",  # a microphone that beeps
    "--use-fake-ui-for-media-stream",
]
# Notes what the page hands to the loudspeaker, as [when, seconds], and how much of it is unplayed.
LISTEN = """
window.heard = { chunks: [], sounding: 0 };
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  heard.chunks.push([when, this.buffer.duration]);
  heard.sounding++;
  this.addEventListener("ended", () => heard.sounding--);
  start.call(this, when);
};
"""

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture
async def page():
    chromium = shutil.which("chromium")
    assert chromium, "run these tests with .ci/clients"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page(permissions=["clipboard-read"])
        page.set_default_timeout(1000 * PATIENCE)
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        await page.add_init_script(LISTEN)
        yield page
        await browser.close()
    assert not errors
    assert not [url for url in urls if not re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url)]


class Relay:
    """One address, behind which a server can die, freeze, or come back as another server."""

    def __init__(self):
        self.server, self.url = None, None
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._writers = []

    def switch_to(self, server):
        """Break every connection. New ones go to `server`, or fail if it is None."""
        self.server = server
        while self._writers:
            self._writers.pop().transport.abort()

    async def serve(self, reader, writer):
        if self.server is None:
            return writer.transport.abort()
        far_reader, far_writer = await asyncio.open_connection(*self.server.address)
        self._writers += [writer, far_writer]
        return await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                writer.write(data)
                await writer.drain()


@pytest.fixture
async def relay():
    relay = Relay()
    listener = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    relay.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    yield relay
    listener.close()
    relay.switch_to(None)
    relay.flowing.set()
