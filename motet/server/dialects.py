"""Turns the requests of both vendors' APIs into motet's, and names their fields in errors."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from motet.audio.formats import AudioSpec
from motet.errors import RequestError, explain
from motet.server.bodies import read_json
from motet.server.connection import connection_of
from motet.server.errors import HEADERS, STATUS
from motet.server.metrics import Transport
from motet.server.openai.ignored import ignored_fields_header
from motet.server.replies import AudioReply
from motet.server.request_metrics import RequestMetrics
from motet.server.state import server_of
from motet.speech.events import Done
from motet.speech.output import Output, Packaging
from motet.speech.request import Options, SpeechRequest
from motet.speech.resolved import ResolvedRequest
from motet.speech.service import SpeechService

M = TypeVar("M", bound=BaseModel)
Resolver: TypeAlias = Callable[[Options], Awaitable[ResolvedRequest]]

_PIECE_BYTES = 46_080
"""As base64 in a message, this stays under the 64 KiB that some clients allow a line."""
_MAX_IGNORED, _MAX_NAME = 16, 64
_VOICE_CURE = (
    "To keep a vendor's id, store a voice under it: `motet voices create THE_ID --clip FILE`, "
    "or `--preset NAME`."
)


class Fields(BaseModel):
    """A vendor's JSON object. Clients send many hints unasked, so unknown fields are no error."""

    model_config = ConfigDict(strict=True, extra="allow")

    @property
    def unknown(self) -> list[str]:
        return [name for name, value in (self.model_extra or {}).items() if value is not None]


@dataclass(frozen=True, slots=True)
class Speech:
    """How a text is to be spoken and encoded."""

    resolved: ResolvedRequest
    spec: AudioSpec

    def restyled(self, fields: Mapping[str, Any]) -> Self:
        """Return the same voice and format with another `speed`, `volume` or `instructions`."""
        checked = Options.parse(fields)
        given = checked.model_dump(exclude_unset=True)
        options = self.resolved.options.model_copy(update=given)
        script = self.resolved.script
        script = replace(script, instructions=checked.instructions or script.instructions)
        spec = replace(self.spec, speed=options.speed, volume=options.volume)
        return type(self)(replace(self.resolved, options=options, script=script), spec)

    def has_style(self, fields: Mapping[str, Any]) -> bool:
        options = self.resolved.options
        return all(value in (None, getattr(options, name)) for name, value in fields.items())


@dataclass(frozen=True, slots=True)
class Translation:
    """A vendor's request in motet's terms."""

    fields: dict[str, Any]
    """The fields of a speech request, which are not validated yet."""
    spec: AudioSpec
    """The format. Its speed and volume come from `fields`."""
    ignored: list[str]
    names: Mapping[str, str]
    """The vendor's name for each field that it calls something else."""
    silent_tags: frozenset[str] = frozenset()

    async def resolve(self, resolver: Resolver, service: SpeechService) -> Speech:
        fields, ignored = dict(self.fields), list(self.ignored)
        capabilities = await service.capabilities_for(fields)
        if "language" not in capabilities.supports and fields.pop("language", None):
            ignored.append(self.names.get("language", "language"))  # clients send one by default
        try:
            with renaming(**self.names):
                resolved = await resolver(Options.parse(fields))
        except RequestError as error:
            if error.code == "voice_not_found":
                raise RequestError(error.code, f"{error} {_VOICE_CURE}", error.param) from None
            raise
        names = tuple(name[:_MAX_NAME] for name in [*ignored, *resolved.ignored][:_MAX_IGNORED])
        rules = replace(resolved.text_rules, silent_tags=self.silent_tags)
        spec = replace(self.spec, speed=resolved.options.speed, volume=resolved.options.volume)
        return Speech(replace(resolved, ignored=names, text_rules=rules), spec)


class VendorReply(AudioReply):
    """Sends plain audio. A subclass may put it into messages, and name their `MEDIA_TYPE`."""

    MEDIA_TYPE: str | None = None

    def reply_headers(self, first_body: bytes) -> Mapping[str, object]:
        utterance = self.output.utterance
        headers = {
            **super().reply_headers(first_body),
            **ignored_fields_header(utterance.resolved.ignored),
        }
        if self.MEDIA_TYPE:
            headers["content-type"] = self.MEDIA_TYPE
        if not utterance.paced:
            headers["content-length"] = len(first_body)
            headers["x-finish-reason"] = utterance.finish_reason
        return headers


@asynccontextmanager
async def admit(
    request: Request, transport: Transport
) -> AsyncIterator[tuple[dict[str, Any], RequestMetrics]]:
    """Count a request for speech, and read its body. The block makes the reply, which ends it."""
    server = server_of(request)
    with ExitStack() as stack:
        request_metrics = stack.enter_context(server.track(transport, request.state.request_id))
        server.check_open()
        server.speech.check_room()  # before the body is read, so that a refusal costs little
        yield await read_json(request), request_metrics
        connection_of(request.scope).release_input()
        stack.pop_all()


async def speak_whole(
    service: SpeechService,
    text: str | None,
    translation: Translation,
    request_metrics: RequestMetrics,
    packaging: Packaging = "stream",
) -> Output:
    with renaming(**translation.names):
        text = SpeechRequest.parse({"input": text}).input
    request_metrics.begin(text)
    speech = await translation.resolve(service.resolve, service)
    utterance = service.speak(speech.resolved, text, paced=packaging == "stream")
    return service.output(utterance, packaging, speech.spec)


def validate(model: type[M], fields: Mapping[str, Any]) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        path = ".".join(map(str, error.errors(include_input=False)[0]["loc"]))
        explained = explain(error)
        with renaming(**{explained.param or "": path}):
            raise explained from None


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Let an error call its field by the vendor's name."""
    try:
        yield
    except RequestError as error:
        if not (name := names.get(error.param or "")):
            raise
        message = error.message.replace(f"'{error.param}'", f"'{name}'")
        raise RequestError(error.code, message, name) from None


def audio_pieces(audio: bytes) -> list[bytes]:
    """Cut audio into the pieces for single messages. Each holds whole samples."""
    return [audio[start : start + _PIECE_BYTES] for start in range(0, len(audio), _PIECE_BYTES)]


def unusual_finish(done: Done) -> dict[str, object]:
    """Return the field that says why speech was cut short. The vendors have none of their own."""
    return {} if done.finish_reason == "stop" else {"finish_reason": done.finish_reason}


def status_of(error: RequestError) -> int:
    return 404 if error.code == "voice_not_found" else STATUS[error.code]


def error_response(error: RequestError, body: Mapping[str, object]) -> Response:
    status = status_of(error)
    return JSONResponse(body, status, HEADERS.get(status))
