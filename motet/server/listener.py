"""The listening socket. It is opened before anything loads, so that a busy port fails at once."""

import contextlib
import errno
import os
import resource
import socket

from motet.errors import StartupError

BACKLOG = 8192
_UNSENT_BYTES = 1 << 17


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(
            address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (socket.gaierror, ValueError) as error:
        raise StartupError(f"Cannot listen on '{host}': {error}. Choose another --host.") from None
    except OSError as error:
        flag = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        cause = os.strerror(error.errno or 0).lower()
        message = f"Cannot listen on {host} port {port}: {cause}. Choose another {flag}."
        raise StartupError(message) from None
    # Connections inherit this. Without it the kernel takes minutes of audio from a stalled reader,
    # and nothing pauses. Sandboxed kernels may not have the option.
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    _allow_many_files()
    listener.setblocking(False)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_files() -> None:
    """Raise the limit on open files. Each client needs one, and the usual limit is 1024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
