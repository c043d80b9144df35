"""motet's own WebSocket, which takes text in pieces and returns audio."""

from motet.server.protocol import Protocol
from motet.server.stream import session

STREAM = Protocol(routers=[session.router], transports={"/v1/audio/speech/stream": "ws"})
