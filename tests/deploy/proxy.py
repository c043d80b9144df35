"""HAProxy on the shipped file, finding two replicas by name as it does under Compose."""

import contextlib
import os
import socket
import socketserver
import struct
import threading

import httpx

from tests.deploy.programs import DOCKER, free_port, running
from tests.servers import PATIENCE, eventually, start_server

HOSTS = ("127.0.0.2", "127.0.0.3")


class _Names(socketserver.BaseRequestHandler):
    """Stands in for Docker's DNS: every name has the addresses in `server.hosts`."""

    def handle(self):
        query, channel = self.request
        question = query[12 : query.index(0, 12) + 5]
        hosts = list(self.server.hosts) if question[-4:-2] == b"\0\1" else []
        head = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        records = [struct.pack("!3HIH4s", 0xC00C, 1, 1, 600, 4, socket.inet_aton(h)) for h in hosts]
        channel.sendto(head + question + b"".join(records), self.client_address)


class Cluster:
    def __init__(self, stack, voices_dir, model, *flags):
        self._stack = stack
        self._port = free_port()
        self._arguments = (model, "--port", self._port, "--voices-dir", voices_dir, *flags)
        self._names = stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), _Names))
        self._names.hosts = set()
        threading.Thread(target=self._names.serve_forever, daemon=True).start()
        stack.callback(self._names.shutdown)

        listen = f"127.0.0.1:{free_port()}"
        places = {
            "LISTEN": listen,
            "DNS": f"127.0.0.1:{self._names.server_address[1]}",
            "REPLICAS": f"replica:{self._port}",
        }
        command = ("haproxy", "-db", "-f", DOCKER / "haproxy.cfg")
        stack.enter_context(running(*command, env=os.environ | places))
        self.url, self.ws_url = f"http://{listen}", f"ws://{listen}"
        self.http = stack.enter_context(
            httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        )
        self.replicas = {}

    def start(self, *hosts):
        """Returns once the proxy sends them work."""
        for host in hosts:
            replica = start_server(*self._arguments, "--host", host, ready=False)
            self.replicas[host] = self._stack.enter_context(replica)
            self._names.hosts.add(host)
        for host in hosts:
            self.replicas[host].wait_ready()
        for host in hosts:
            self._wait_in_use(self.replicas[host])

    def forget(self, host):
        """Docker takes a stopped container's address out of its DNS."""
        self._names.hosts.remove(host)

    def speak(self, input="Hi.", **fields):
        body = {"input": input, "response_format": "pcm", **fields}
        return self.http.post("/v1/audio/speech", json=body)

    def _wait_in_use(self, replica):
        before = replica.metric("requests_total")  # Sent while it loaded, before its first check.

        def reached():
            with contextlib.suppress(httpx.ConnectError):
                self.speak("")  # Refused, and counted by whichever replica got it.
            return replica.metric("requests_total") > before

        eventually(reached, "the replica is in use")


@contextlib.contextmanager
def cluster_of(voices_dir, model, *flags):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, voices_dir, model, *flags)
