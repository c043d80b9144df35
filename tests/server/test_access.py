import json
import re

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.server.wire import KEY, error_of

SOCKETS = ["/v1/audio/speech/stream", "/v1/realtime"]
OPEN = {"/health", "/ready", "/live", "/metrics", "/v1/audio/models", "/v1/audio/voices"}


@pytest.fixture
def stranger(small_server):
    with httpx.Client(base_url=small_server.url, trust_env=False) as client:
        yield client


def refusal(url, **options):
    with pytest.raises(InvalidStatus) as caught:
        connect(url, proxy=None, **options)
    response = caught.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


def test_every_route_needs_the_key_but_those_for_discovery(stranger):
    paths = stranger.get("/openapi.json").json()["paths"]
    assert paths.keys() > OPEN
    for path, operations in paths.items():
        for method in operations:
            response = stranger.request(method, re.sub("{.*?}", "ryan", path))
            if method == "get" and path in OPEN:
                assert response.status_code == 200
            else:
                assert response.status_code == 401
                assert "invalid_api_key" in response.text


@pytest.mark.parametrize(
    "value", [f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", KEY, f"Basic {KEY}", "Bearer", b"Bearer \xe9"]
)
def test_a_wrong_key_is_refused(stranger, value):
    response = stranger.get("/v1/models", headers={"authorization": value})
    assert error_of(response) == (401, "invalid_api_key", None)


def test_the_scheme_may_have_any_case_and_a_key_in_the_url_is_not_read(stranger):
    assert stranger.get("/v1/models", headers={"authorization": f"bearer {KEY}"}).is_success
    assert stranger.get("/v1/models", params={"api_key": KEY, "key": KEY}).status_code == 401


def test_without_the_key_only_presets_are_listed(small_server, stranger):
    def ids(client):
        return {voice["id"] for voice in client.get("/v1/audio/voices").json()["voices"]}

    small_server.http.post("/v1/audio/voices", data={"name": "private", "preset": "ryan"})
    assert ids(small_server.http) - ids(stranger) == {"private"}
    assert "ryan" in ids(stranger)
    assert small_server.http.delete("/v1/audio/voices/private").is_success


def test_with_a_key_every_origin_may_call_and_read_the_headers(small_server, stranger):
    origin = {"origin": "https://app.example"}
    asking = origin | {"access-control-request-method": "POST"}
    preflight = stranger.options("/v1/audio/speech", headers=asking)
    assert preflight.status_code == 204
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    for client in (small_server.http, stranger):  # a page must be able to read the 401 too
        headers = client.get("/v1/models", headers=origin).headers
        assert headers["access-control-allow-origin"] == "*"
        assert headers["access-control-expose-headers"] == "*"


@pytest.mark.parametrize("origin", ["https://app.example", "null", "http://127.0.0.1.example", ""])
def test_without_a_key_another_sites_page_is_refused(tiny_server, origin):
    response = tiny_server.http.post("/v1/audio/speech", headers={"origin": origin})
    assert error_of(response) == (403, "origin_not_allowed", None)
    assert "access-control-allow-origin" not in response.headers


def test_without_a_key_its_own_page_and_any_key_pass(tiny_server):
    headers = {"origin": tiny_server.url, "authorization": "Bearer anything"}
    assert tiny_server.http.get("/v1/models", headers=headers).is_success


@pytest.mark.parametrize("path", SOCKETS)
def test_a_handshake_obeys_the_same_rules(small_server, tiny_server, path):
    url = small_server.ws_url + path
    wrong = ["realtime", "openai-insecure-api-key.nope"]
    assert refusal(f"{url}?api_key={KEY}") == (401, "invalid_api_key")
    assert refusal(url, subprotocols=wrong) == (401, "invalid_api_key")
    foreign = refusal(tiny_server.ws_url + path, origin="https://app.example")
    assert foreign == (403, "origin_not_allowed")
    offered = ["realtime", f"openai-insecure-api-key.{KEY}"]
    with connect(url, subprotocols=offered, origin="https://app.example", proxy=None) as socket:
        assert socket.subprotocol == "realtime"
    with connect(url, additional_headers={"authorization": f"Bearer {KEY}"}, proxy=None) as socket:
        assert socket.subprotocol is None


def test_a_socket_to_an_unknown_route_is_a_404(tiny_server):
    assert refusal(tiny_server.ws_url + "/v1/nothing") == (404, "not_found")
