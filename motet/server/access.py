"""Decides who may use the server. It checks the API key, and a browser's origin and host name."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from starlette.types import Scope

from motet.errors import RequestError, StartupError

Headers: TypeAlias = dict[bytes, bytes]

_OPEN_PATHS = re.compile(
    "/health|/ready|/live|/metrics|/v1/audio/models"
    "|/|/playground/[^/]+|/docs|/docs/[^/]+|/openapi[.]json"
)
"""Anyone may read these. Every other route needs the key, so a new one is guarded by default."""
_VOICE_LIST = "/v1/audio/voices"
"""Open WebUI reads this without the key. The route then shows only the presets."""

_KEY_SUBPROTOCOL = "openai-insecure-api-key."
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:\d+)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PORT = re.compile(r":\d+$")


@dataclass(frozen=True)
class Access:
    """The access rules of one server. Each check raises `RequestError` to refuse a request."""

    api_key: bytes | None = field(default=None, repr=False)
    allowed_origins: frozenset[str] = frozenset()
    loopback_host: str | None = None
    """The name or address that the server listens on, if only this machine can reach it."""

    @classmethod
    def from_options(
        cls,
        host: str,
        api_key: str | None,
        allowed_origins: Iterable[str],
        published_on: str | None = None,
    ) -> Self:
        """Build the rules from `motet serve`'s options. Raise `StartupError` if one is wrong."""
        # A container listens on every address, though its port may be published on loopback only.
        hosts = [host, _host_name(published_on)] if published_on and ":" in published_on else [host]
        return cls(
            None if api_key is None else _parse_key(api_key),
            frozenset(map(_parse_origin, allowed_origins)),
            next((name.lower() for name in hosts if _is_loopback(name)), None),
        )

    def check_key(self, scope: Scope, headers: Headers) -> bool:
        """Return whether the caller is trusted. One who is not may use only the open routes."""
        if self.api_key is None:
            return True
        offered = [key for key in _offered_keys(scope, headers) if key]
        if any(hmac.compare_digest(key, self.api_key) for key in offered):
            return True
        path = scope["path"]
        is_open = _OPEN_PATHS.fullmatch(path) or (path == _VOICE_LIST and not offered)
        if is_open and scope.get("method") in ("GET", "HEAD"):
            return False
        problem = "The API key is wrong." if offered else "This server needs an API key."
        raise RequestError("invalid_api_key", f"{problem} Send 'Authorization: Bearer KEY'.")

    def check_browser(self, scope: Scope, headers: Headers) -> None:
        """Refuse other sites' pages. With no key, nothing else keeps them from a local server."""
        if self.api_key is not None or not _is_browser(scope, headers):
            return
        host = headers.get(b"host", b"").decode("latin-1").lower()
        origin = headers[b"origin"].decode("latin-1").lower() if b"origin" in headers else None
        if origin in self.allowed_origins:
            return
        if origin is not None and not _is_same_origin(origin, host, headers):
            raise _origin_refusal("This page has another origin than the server.", origin)
        # A page can point its own name at 127.0.0.1 (DNS rebinding), and so become same-origin.
        if self.loopback_host and not self._is_own_name(_host_name(host)):
            raise _origin_refusal("The server does not know the host name in this URL.", origin)

    def _is_own_name(self, name: str) -> bool:
        allowed = (_host_name(origin.partition("://")[2]) for origin in self.allowed_origins)
        if name in ("localhost", self.loopback_host, *allowed) or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)  # an address cannot be rebound
        except ValueError:
            return False
        return True


def _parse_key(text: str) -> bytes:
    key = text.strip()  # a secret that is read from a file ends in a newline
    if not key:
        raise StartupError(
            "The API key is empty. Give --api-key or MOTET_API_KEY a value,"
            " or leave both out to serve with no key."
        )
    if re.search(r"[\x00-\x1f\x7f]", key):
        raise StartupError(
            "The API key contains a line break or another control character,"
            " which no client can send. Choose another key."
        )
    return os.fsencode(key)


def _parse_origin(text: str) -> str:
    """Spell an origin as browsers do: in lower case, with no last slash and no default port."""
    origin = text.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--allow-origin takes one origin with no path, such as http://localhost:5173, but got"
            f" {text!r}. To allow every origin, set --api-key."
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _is_loopback(host: str) -> bool:
    try:
        addresses = [info[4][0] for info in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return False  # the server cannot listen there either, and will say so
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def _offered_keys(scope: Scope, headers: Headers) -> Iterator[bytes]:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield key.strip()
    yield headers.get(b"x-api-key", b"")  # Cartesia's clients
    yield headers.get(b"xi-api-key", b"")  # ElevenLabs' clients
    for subprotocol in scope.get("subprotocols", ()):  # a browser cannot set a socket's headers
        if subprotocol.startswith(_KEY_SUBPROTOCOL):
            yield subprotocol.removeprefix(_KEY_SUBPROTOCOL).encode("latin-1", "replace")


def _is_browser(scope: Scope, headers: Headers) -> bool:
    """Return whether a browser sent the request, judging by headers that a page cannot remove."""
    if b"origin" in headers or b"sec-fetch-site" in headers:
        return True
    # A same-origin GET over plain HTTP has neither, but it has Accept-Language. So has Node's
    # fetch, which differs in that it always sends Sec-Fetch-Mode.
    is_read = scope.get("method") in ("GET", "HEAD")
    return is_read and b"accept-language" in headers and b"sec-fetch-mode" not in headers


def _is_same_origin(origin: str, host: str, headers: Headers) -> bool:
    """Compare the origins. The browser's header goes first, since a proxy may rewrite `Host`."""
    if b"sec-fetch-site" in headers:
        return headers[b"sec-fetch-site"] == b"same-origin"
    scheme, separator, authority = origin.partition("://")
    return bool(separator) and authority == host.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def _host_name(authority: str) -> str:
    return _PORT.sub("", authority).strip("[]")


def _origin_refusal(problem: str, origin: str | None) -> RequestError:
    example = origin if origin and _ORIGIN.fullmatch(origin) else "ORIGIN"
    cure = f"To let it in, start the server with --allow-origin {example}, or with --api-key."
    return RequestError("origin_not_allowed", f"{problem} {cure}")
