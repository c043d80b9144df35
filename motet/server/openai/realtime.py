"""`/v1/realtime`: the part of OpenAI's Realtime protocol that clients use to read text aloud."""

from typing import Any

from fastapi import APIRouter, WebSocket

from motet.errors import RequestError
from motet.server.bodies import parsed_size
from motet.server.errors import describe
from motet.server.openai import realtime_schema as schema
from motet.server.openai.realtime_response import Response, event, new_id
from motet.server.sockets.session import Interruption, Session, unknown_event
from motet.speech.request import Options
from motet.speech.resolved import ResolvedRequest

_EVENTS = (
    "session.update, response.create, response.cancel, conversation.item.create, "
    "conversation.item.truncate"
)


class RealtimeSession(Session[Response]):
    AT_ONCE = 2  # one that is heard, and the next

    def __init__(self, websocket: WebSocket) -> None:
        super().__init__(websocket)
        self._settings = schema.Settings(model=websocket.query_params.get("model"))
        self._resolved: ResolvedRequest | None = None
        """The latest request. It is reused, with its voice, while the options stay the same."""
        self._resolved_options: Options | None = None
        self._cancelled_early = False
        self._held = ""
        """The text of the items that no response has spoken."""

    async def begin(self) -> bool:
        self._post_session("session.created")
        return True

    async def handle(self, message: dict[str, Any]) -> None:
        match message.get("type"):
            case "session.update":
                await self._update(schema.SessionUpdate.parse(message))
            case "response.create":
                fields = schema.ResponseCreate.parse(message).response
                await self._respond(fields or schema.ResponseFields())
            case "conversation.item.create":
                self._hold(schema.ItemCreate.parse(message).item)
            case "conversation.item.truncate":
                self._truncate(schema.ItemTruncate.parse(message))
            case "response.cancel":
                self._stop(schema.ResponseCancel.parse(message).response_id)
            case other:
                raise unknown_event(other, _EVENTS)

    def interrupt(self, message: dict[str, Any]) -> Interruption:
        id = message.get("response_id")
        if message.get("type") != "response.cancel" or not self._cancel_open(id):
            return "wait"
        if id is None:  # in its turn, it also cancels the responses that are still to be created
            self._cancelled_early = True
            return "wait"
        return "done"

    def refuse(self, error: RequestError, message: dict[str, Any]) -> None:
        id = message.get("event_id")
        fields = {**describe(error).model_dump(), "event_id": id if isinstance(id, str) else None}
        self.channel.post(event("error", error=fields))

    async def _update(self, update: schema.SessionUpdate) -> None:
        settings = self._settings.merged(update.session, "session")
        try:
            options = settings.options()
            self._resolved = await self.resolve(options)
            self._resolved_options = options
        except RequestError as error:
            if error.code != "voice_required":  # Pipecat names its voice only in each response
                raise settings.locate(error, "session") from None
            self._resolved = None
        self._settings = settings.without_unknown(options)
        self._count_remembered()
        self._post_session("session.updated")

    def _count_remembered(self) -> None:
        """Count the memory of the settings and the latest options. A shared clip counts once."""
        values = [*self._settings.motet.values(), *dict(self._resolved_options or {}).values()]
        distinct = {id(value): value for value in values}
        self.channel.connection.keep_input(parsed_size(list(distinct.values())))

    def _hold(self, item: schema.Item) -> None:
        text = _text_of([item], "item")
        held = f"{self._held}\n{text}" if self._held else text
        self.check_length(len(held), "item")
        self._held = held
        described = {
            "id": item.id or new_id("item"),
            "object": "realtime.item",
            "type": "message",
            "role": "user",
            "status": "completed",
            "content": [{"type": "input_text", "text": part} for part in item.texts],
        }
        self.channel.post(event("conversation.item.added", item=described))
        self.channel.post(event("conversation.item.done", item=described))

    async def _respond(self, fields: schema.ResponseFields) -> None:
        fields.check_metadata()
        if fields.input is None and self._held:
            text, still_held = self._held, ""
        else:
            text, still_held = _text_of(fields.input or [], "response.input"), self._held
        self.check_length(len(text) + len(still_held), "response.input")
        settings = self._settings.merged(fields, "response")
        try:
            options = settings.options()
            if not self._resolved or self._resolved_options != options:
                self._resolved = await self.resolve(options)
                self._resolved_options = options
                self._count_remembered()
        except RequestError as error:
            raise settings.locate(error, "response") from None
        self.check_room()
        output = self.server.speech.output(self.server.speech.speak(self._resolved, text))
        self._held = still_held
        request_metrics = self.server.track("realtime", f"{self.id}.{self.started}")
        if self.open:
            output.start_at(next(reversed(self.open)).output.ends_at)
        self.start(
            Response(
                self.started,
                self.channel,
                request_metrics,
                output,
                text,
                fields.metadata,
                self._move_up,
            )
        )

    def _truncate(self, asked: schema.ItemTruncate) -> None:
        """Cancel an item that is no longer played. No conversation is kept that could be cut."""
        self.cancel(*[response for response in self.open if response.item_id == asked.item_id])
        self.channel.post(event("conversation.item.truncated", **asked.model_dump()))

    def _move_up(self, done: Response, heard_at: float) -> None:
        """Give the later responses their real deadlines, now that an earlier one has ended.

        The client plays responses in order. As equals, a later one would take the engine's time
        from the one that is being heard.
        """
        if all(response.number >= done.number for response in self.open):
            for response in list(self.open)[: self.AT_ONCE + 1]:
                if response is not done:
                    response.output.start_at(heard_at)
                    heard_at = response.output.ends_at

    def _stop(self, id: str | None) -> None:
        cancelled_early, self._cancelled_early = self._cancelled_early, False
        if not self._cancel_open(id) and not (cancelled_early and id is None):
            raise RequestError("response_cancel_not_active", "There is no such response to cancel.")

    def _cancel_open(self, id: str | None) -> bool:
        responses = [response for response in self.open if id in (None, response.id)]
        self.cancel(*responses)
        return bool(responses)

    def _post_session(self, type: str) -> None:
        checkpoint = (
            self._resolved.checkpoint if self._resolved else self.server.engine.checkpoints[0]
        )
        session = {
            "id": self.id,
            "object": "realtime.session",
            "type": "realtime",
            "model": checkpoint.name,
            **self._settings.describe(),
        }
        self.channel.post(event(type, session=session))


def _text_of(items: list[schema.Item], param: str) -> str:
    text = "\n".join(text for item in items for text in item.texts)
    if not text.strip():
        message = "There is no text to speak. Give a user message with 'input_text' content."
        raise RequestError("missing_parameter", message, param)
    return text


router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime_socket(websocket: WebSocket) -> None:
    await RealtimeSession(websocket).serve()
