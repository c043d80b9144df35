"""Cartesia's API: speech over HTTP and a socket, and voices."""

from motet.server.cartesia import session, speech, voices
from motet.server.cartesia.errors import render_error
from motet.server.protocol import Protocol

CARTESIA = Protocol(
    routers=[speech.router, session.router, voices.router],
    transports=dict.fromkeys(("/tts/bytes", "/tts/sse", "/tts/websocket"), "cartesia"),
    render_error=render_error,
)
