"""OpenAI's API: speech, Realtime, voices and models."""

from motet.server.openai import models, preview, realtime, speech, voices
from motet.server.protocol import Protocol

OPENAI = Protocol(
    routers=[speech.router, preview.router, realtime.router, voices.router, models.router],
    transports={speech.PATH: "http", "/v1/realtime": "realtime"},
)
