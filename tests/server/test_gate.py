"""The key, the origin rule and the spelling of paths, on a server with no engine process."""

import re
from pathlib import Path

import pytest
from fastapi import APIRouter
from starlette.responses import JSONResponse

from motet.errors import RequestError, StartupError
from motet.server import app
from motet.server.access import Access
from motet.server.protocol import Protocol, Protocols
from tests.server.wire import KEY, error_of

EXTENSION = "chrome-extension://abcdefghijklmnop"
BROWSER = {"accept-language": "en-GB,en;q=0.9"}
FORBIDDEN = (403, "origin_not_allowed", None)
DOCKERFILE = (Path(__file__).parents[2] / "docker/Dockerfile").read_text()
IMAGE = dict(re.findall(r"^(?:ENV)? +(MOTET_\w+)=(\S+)", DOCKERFILE, re.MULTILINE))


def rules(host="127.0.0.1", key=None, origins=()):
    return pytest.mark.parametrize("access", [Access.from_options(host, key, origins)], ids=[""])


@pytest.mark.parametrize("key", ["", " ", "\n", "two\nlines"])
def test_a_key_that_is_empty_or_cannot_be_sent_is_refused_at_the_start(key):
    with pytest.raises(StartupError, match="API key"):
        Access.from_options("127.0.0.1", key, [])


@pytest.mark.parametrize("origin", ["*", "null", "localhost:5173", "http://a.example/page", ""])
def test_an_allowed_origin_must_be_an_origin(origin):
    with pytest.raises(StartupError, match="--allow-origin"):
        Access.from_options("127.0.0.1", None, [origin])


@rules(key=f"{KEY}\r\n")
async def test_the_key_is_read_from_each_header_and_its_last_newline_does_not_count(puppet):
    for name, prefix in [("authorization", "Bearer "), ("x-api-key", ""), ("xi-api-key", "")]:
        for key, status in [(KEY, 200), (KEY + "x", 401)]:
            response = await puppet.http.get("/v1/models", headers={name: prefix + key})
            assert response.status_code == status


@rules(key=KEY)
async def test_a_doubled_slash_reaches_the_route_and_still_needs_the_key(puppet):
    for path in ("/v1//models", "//v1/models", "/v1/%2Fmodels"):
        url = puppet.url + path
        assert (await puppet.http.get(url)).status_code == 401
        assert (await puppet.http.get(url, headers={"x-api-key": KEY})).status_code == 200
    url = f"{puppet.url}/v1//audio/speech"
    response = await puppet.http.post(url, json={}, headers={"x-api-key": KEY})
    assert error_of(response) == (400, "missing_parameter", "input")


@pytest.mark.parametrize("path", ["/audio/speech", "/v1/v1/audio/speech", "/v1/audio/speech/"])
async def test_a_wrong_base_url_gets_a_hint(puppet, path):
    response = await puppet.http.post(path)
    assert error_of(response) == (404, "not_found", None)
    assert "Did you mean /v1/audio/speech?" in response.text


@rules(key=KEY)
async def test_the_api_s_reference_needs_no_key_and_no_other_host(puppet):
    page = (await puppet.http.get("/docs")).text
    assert "//" not in page
    files = re.findall(r'(?:src|href)="(.*?)"', page)
    assert len(files) == 3
    for file in [*files, "openapi.json"]:
        assert (await puppet.http.get(file)).status_code == 200


@pytest.fixture
def new_protocol(monkeypatch):
    router = APIRouter()

    @router.post("/new/{voice}")
    async def speak(voice: str):
        raise RequestError("voice_not_found", "No such voice.")

    def render_error(error, request_id):
        return JSONResponse({"fault": error.code, "id": request_id}, 418)

    protocol = Protocol([router], {"/new/{voice}": "new"}, render_error)
    monkeypatch.setattr(app, "PROTOCOLS", Protocols(protocol))


@rules(key=KEY)
async def test_a_new_protocol_is_guarded_and_has_its_own_errors_and_label(new_protocol, puppet):
    refused = await puppet.http.post("/new/amy", headers={"x-request-id": "r1"})
    assert refused.json() == {"fault": "invalid_api_key", "id": "r1"}
    assert puppet.metric("requests_total", transport="new", outcome="invalid") == 1
    puppet.http.headers["x-api-key"] = KEY
    assert (await puppet.http.post("/new/amy")).json()["fault"] == "voice_not_found"
    assert (await puppet.http.get("/new/amy")).json()["fault"] == "method_not_allowed"


async def test_a_page_on_another_port_or_scheme_is_refused_and_told_the_cure(puppet):
    other_port = {"origin": "http://127.0.0.1:5173"}
    response = await puppet.http.delete("/v1/audio/voices/amy", headers=other_port)
    assert error_of(response) == FORBIDDEN
    assert "--allow-origin http://127.0.0.1:5173" in response.text
    assert "access-control-allow-origin" not in response.headers
    other_scheme = {"origin": puppet.url.replace("http", "https"), "sec-fetch-site": "cross-site"}
    assert error_of(await puppet.http.get("/v1/models", headers=other_scheme)) == FORBIDDEN


@rules(origins=[EXTENSION, "HTTPS://App.example:443/"])
async def test_an_allowed_origin_may_call_and_read_the_answer(puppet):
    for origin in (EXTENSION, "https://app.example"):
        headers = {"origin": origin, "sec-fetch-site": "cross-site"}
        asking = headers | {"access-control-request-method": "POST"}
        assert (await puppet.http.options("/v1/audio/speech", headers=asking)).status_code == 204
        response = await puppet.http.get("/v1/models", headers=headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")
    response = await puppet.http.get("/v1/models", headers={"origin": "https://app.example:8443"})
    assert error_of(response) == FORBIDDEN


@rules(origins=["https://tts.example"])
async def test_on_loopback_a_browser_must_use_a_name_that_cannot_be_rebound(puppet):
    async def status(host, headers):
        response = await puppet.http.get("/v1/audio/voices", headers={"host": host} | headers)
        return response.status_code

    assert await status("evil.example:8000", BROWSER) == 403
    assert await status("evil.example:8000", {"origin": "http://evil.example:8000"}) == 403
    assert await status("localhost.evil.example", BROWSER) == 403
    for host in ("localhost:8000", "LOCALHOST", "tts.localhost", "[::1]:8000", "tts.example"):
        assert await status(host, BROWSER) == 200
    node_fetch = {"accept-language": "*", "sec-fetch-mode": "cors"}
    for program in ({}, node_fetch):
        assert await status("host.docker.internal:8000", program) == 200


@rules(host="0.0.0.0")
async def test_the_server_s_own_page_works_behind_a_proxy(puppet):
    for headers in (
        {"host": "tts.example", "origin": "https://tts.example"},
        {"host": "tts.example:443", "origin": "https://tts.example"},
        {"host": "tts.example:8080", "origin": "http://tts.example:8080"},
        {"host": "replica:8000", "origin": "https://tts.example", "sec-fetch-site": "same-origin"},
    ):
        assert (await puppet.http.get("/v1/models", headers=headers | BROWSER)).status_code == 200


@pytest.mark.parametrize(
    ("access", "status"),
    [
        (Access.from_options(IMAGE["MOTET_HOST"], None, [], published_on), status)
        for published_on, status in [
            (IMAGE.get("MOTET_PUBLISHED_ON"), 403),  # as after a plain `docker run`
            ("127.0.0.1:8000", 403),
            ("[::1]:8000", 403),
            ("0.0.0.0:8000", 200),
            ("8000", 200),
        ]
    ],
)
async def test_a_container_that_is_published_on_loopback_checks_host_names(puppet, status):
    headers = {"host": "evil.example:8000"} | BROWSER
    assert (await puppet.http.get("/v1/audio/voices", headers=headers)).status_code == status
