"""Ends a client program before it looks up or contacts any address but this machine's own.

The clients default to their vendors' servers, so a forgotten base URL must never get that far.
Python imports this file at start-up, because the tests put its folder on PYTHONPATH.
"""

import os
import sys

LOOPBACK = (None, "127.0.0.1", "::1", "localhost")
REFUSED = 97


def allow_only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in LOOPBACK:
        print(f"Refused {event} for {host!r}.", file=sys.stderr, flush=True)
        os._exit(REFUSED)  # a client would catch an exception, and try again


sys.addaudithook(allow_only_loopback)
