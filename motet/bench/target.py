"""The address of the server under test."""

import contextlib
import http.client
from dataclasses import dataclass
from urllib.parse import urlsplit

from motet.errors import MotetError

SPEECH_ROUTE = "/v1/audio/speech"


@dataclass(frozen=True, slots=True)
class Target:
    host: str
    port: int
    tls: bool
    authority: str
    """The host and port as the URL has them."""
    root: str
    """The path before `/v1`, which a proxy may need."""
    api_key: str | None

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> "Target":
        """Read a URL, which may be the server's root, its `/v1`, or the speech route itself."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError as error:
            raise MotetError(f"{url!r} is not a URL: {error}.") from error
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise MotetError(f"{url!r} is not a URL like http://127.0.0.1:8000.")
        root = parts.path.rstrip("/").removesuffix(SPEECH_ROUTE).removesuffix("/v1")
        tls, authority = parts.scheme == "https", parts.netloc.rpartition("@")[2]
        return cls(parts.hostname, port or (443 if tls else 80), tls, authority, root, api_key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def get(self, path: str) -> bytes | None:
        """Return the body of the answer, or None unless its status is 200. This call blocks."""
        connect = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        with contextlib.closing(connect(self.host, self.port, timeout=5)) as connection:
            try:
                connection.request("GET", self.root + path, headers=self.headers)
                response = connection.getresponse()
                return response.read() if response.status == 200 else None
            except (OSError, http.client.HTTPException):
                return None
