"""The OpenAPI document: FastAPI's own, with what it cannot see for itself."""

from typing import Any

from fastapi import FastAPI

from motet.audio.formats import FORMATS, content_type
from motet.server.errors import documented
from motet.server.openai import speech
from motet.speech.request import SpeechRequest

_MEDIA_TYPES = [*(content_type(name, 0).partition(";")[0] for name in FORMATS), "text/event-stream"]
_HEADERS = {
    "X-Request-Id": "The caller's, or a new one.",
    "X-Model": "The loaded model.",
    "X-Voice": "The voice that was used, `inline` for a clip in the request, or `none`.",
    "X-Seed": "The seed that was used.",
    "X-Sample-Rate": "In Hz.",
    "X-Channels": "1.",
    "X-Bit-Depth": "16, for `pcm` and `wav`.",
    "X-Ignored-Fields": "Up to 16 fields that had no effect, percent-encoded.",
    "X-Finish-Reason": "`stop`, `length` or `guard`. Only with `stream: false`.",
    "X-Prompt-Tokens": "Prompt positions. Only with `stream: false`.",
    "X-Completion-Tokens": "Autoregressive steps. Only with `stream: false`.",
}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["paths"] = {speech.PATH: {"post": _speech()}} | schema["paths"]
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for name in ("HTTPValidationError", "ValidationError"):
            schema["components"]["schemas"].pop(name, None)
        for path in schema["paths"].values():
            for operation in path.values():
                operation["responses"].pop("422", None)  # never sent
                if "401" in operation["responses"]:
                    operation["security"] = [{"key": []}, {}]  # a server may have none
        return schema


def _speech() -> dict[str, Any]:
    example = {"input": "Your table is ready.", "voice": "default", "response_format": "wav"}
    body = {"schema": SpeechRequest.model_json_schema(), "example": example}
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorBody"}}}
    audio = {
        "description": "The audio, as bytes or inside server-sent events.",
        "content": {media_type: {} for media_type in _MEDIA_TYPES},
        "headers": {
            name: {"description": meaning, "schema": {"type": "string"}}
            for name, meaning in _HEADERS.items()
        },
    }
    errors = {
        str(status): {"description": response["description"], "content": error}
        for status, response in documented(400, 401, 403, 413, 500, 503).items()
    }
    return {
        "tags": ["Speech"],
        "operationId": "create_speech",
        "summary": "Create Speech",
        "description": (
            "The status line waits for the first audio, so bad input and overload have real status"
            " codes. A later failure breaks the connection. Closing it cancels the request."
        ),
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {"200": audio, **errors},
    }
