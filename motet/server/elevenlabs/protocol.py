"""ElevenLabs' API: speech over HTTP and two sockets, voices and models."""

from motet.server.elevenlabs import catalog, session, speech
from motet.server.elevenlabs.errors import render_error
from motet.server.protocol import Protocol

ELEVENLABS = Protocol(
    routers=[speech.router, session.router, catalog.router],
    transports={"/v1/text-to-speech/{rest:path}": "elevenlabs"},
    render_error=render_error,
)
