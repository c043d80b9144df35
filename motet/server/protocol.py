"""What a protocol tells the server about itself. `app.py` lists the protocols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fastapi import APIRouter
from starlette.responses import Response
from starlette.routing import Match, compile_path
from starlette.types import Scope

from motet.errors import RequestError
from motet.server.errors import error_response
from motet.server.metrics import Transport

ErrorRenderer: TypeAlias = Callable[[RequestError, str], Response]
"""Builds the HTTP response for an error, given the request's id."""


def _default_error(error: RequestError, _request_id: str) -> Response:
    return error_response(error)


@dataclass(frozen=True)
class Protocol:
    """One API that the server speaks. Its routes need the API key and obey the origin rule."""

    routers: Sequence[APIRouter]
    transports: Mapping[str, Transport] = field(default_factory=dict)
    """The metrics label of each path that makes speech. A path may hold `{parameters}`."""
    render_error: ErrorRenderer = _default_error
    """Answers every HTTP error on these routes, including refusals at the gate."""

    def serves(self, scope: Scope) -> bool:
        """Return whether one of the routes has the request's path, with whatever method."""
        routes = (route for router in self.routers for route in router.routes)
        return any(route.matches(scope)[0] != Match.NONE for route in routes)


class Protocols:
    """Finds the protocol of a request that has failed. The first one that serves it wins."""

    def __init__(self, *protocols: Protocol) -> None:
        self.routers = [router for protocol in protocols for router in protocol.routers]
        self._protocols = protocols
        self.transports = [name for each in protocols for name in each.transports.values()]
        self._paths = [
            (compile_path(path)[0], transport)
            for protocol in protocols
            for path, transport in protocol.transports.items()
        ]

    def transport_of(self, scope: Scope) -> Transport | None:
        return next((name for path, name in self._paths if path.match(scope["path"])), None)

    def error_response(self, scope: Scope, error: RequestError) -> Response:
        renderers = (each.render_error for each in self._protocols if each.serves(scope))
        return next(renderers, _default_error)(error, scope["state"]["request_id"])
