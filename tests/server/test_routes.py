import pytest

from motet.speech.request import SpeechRequest
from tests.server.wire import error_of


def test_models_says_what_the_checkpoint_can_do(small_server):
    listing = small_server.http.get("/v1/models").json()
    (model,) = listing["data"]
    assert (listing["object"], model["object"], model["id"]) == ("list", "model", "endless")
    assert (model["family"], model["sample_rate"], model["channels"]) == ("qwen3-tts", 24000, 1)
    assert "english" in model["languages"]
    assert "instructions" in model["supports"]
    assert "ref_audio" not in model["supports"]
    assert model["defaults"].items() >= {"voice": "ryan", "temperature": 0.9, "top_k": 4}.items()
    assert small_server.http.get("/v1/models/Some/other-model").json() == model
    names = small_server.http.get("/v1/audio/models").json()
    assert names == {"models": [{"id": "endless", "name": "endless"}]}


@pytest.mark.parametrize("path", ["/health", "/ready", "/live"])
def test_probes_pass_once_ready(small_server, path):
    response = small_server.http.get(path)
    assert (response.status_code, response.json()) == (200, {"status": "ready"})
    assert small_server.http.head(path).status_code == 200


@pytest.mark.parametrize(
    "path", ["/v1/readyz", "/v1/test", "/v1/", "/v1/audio/speech/batch", "/playground/%2e%2e"]
)
def test_an_unknown_route_is_a_404(small_server, path):
    assert error_of(small_server.http.get(path)) == (404, "not_found", None)


@pytest.mark.parametrize(
    ("path", "allowed"),
    [("/v1/audio/speech", "POST"), ("/v1/audio/voices", "GET, POST"), ("/health", "GET, HEAD")],
)
def test_a_wrong_method_is_a_405_with_the_right_ones(small_server, path, allowed):
    response = small_server.http.put(path)
    assert error_of(response) == (405, "method_not_allowed", None)
    assert response.headers["allow"] == allowed


def test_openapi_describes_every_field(small_server):
    response = small_server.http.get("/openapi.json")
    assert '"422"' not in response.text
    paths = response.json()["paths"]
    speech = paths["/v1/audio/speech"]["post"]["requestBody"]["content"]["application/json"]
    form = paths["/v1/audio/voices"]["post"]["requestBody"]["content"]["multipart/form-data"]
    assert speech["schema"]["properties"].keys() >= SpeechRequest.model_fields.keys()
    fields = speech["schema"]["properties"] | form["schema"]["properties"]
    assert [name for name, field in fields.items() if not field.get("description")] == []
    assert "/openapi.json" in small_server.http.get("/docs").text
