"""A WebSocket's connection, whose close code reaches a client that is still sending."""

import logging

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol


class SocketConnection(WebSocketsSansIOProtocol):
    """After a bad frame, it discards what comes until the client hangs up or time is up.

    Closing with bytes unread would reset the connection, and the close frame could be lost.
    """

    def data_received(self, data: bytes) -> None:
        if not self.disconnected:
            super().data_received(data)
            if self.disconnected and not self.transport.is_closing():
                self.transport.write_eof()

    def handle_parser_exception(self) -> None:
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.close)
        self.close_sent = self.disconnected = True
        self.frames = []
        self.writable.set()
        self.queue.put_nowait({"type": "websocket.disconnect", "code": 1006})


def worth_logging(record: logging.LogRecord) -> bool:
    """uvicorn logs a traceback for a client's bad text, which its close code already names."""
    return record.funcName != "send_receive_event_to_app"
