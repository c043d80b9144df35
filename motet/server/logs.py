"""The log of a server process."""

import logging

from motet.server.sockets.connection import worth_logging


def configure_logging() -> None:
    """Send this process's log to standard error. Call it once, when the process starts."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("motet").setLevel(logging.INFO)
    logging.getLogger("uvicorn.error").addFilter(worth_logging)
