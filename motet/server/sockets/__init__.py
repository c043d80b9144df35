"""The two WebSocket protocols. Both only translate: `motet.speech` does the speaking."""

from fastapi import APIRouter, WebSocket

from motet.server.sockets.realtime import RealtimeSession
from motet.server.sockets.stream import StreamSession

router = APIRouter()


@router.websocket("/v1/audio/speech/stream")
async def stream_socket(websocket: WebSocket) -> None:
    await StreamSession(websocket).serve()


@router.websocket("/v1/realtime")
async def realtime_socket(websocket: WebSocket) -> None:
    await RealtimeSession(websocket).serve()
