"""`/tts/websocket`: Cartesia's socket."""

from typing import Any

from fastapi import APIRouter, WebSocket

from motet.errors import RequestError
from motet.server.cartesia.messages import Messages, error_message
from motet.server.cartesia.schema import Generation, Input
from motet.server.dialects import validate
from motet.server.sockets.contexts import Context, ContextSession, context_id
from motet.server.sockets.session import MAX_OPEN, Interruption

DEFAULT_BUFFER_DELAY_MS = 3000


class CartesiaSession(ContextSession):
    TRANSPORT = "cartesia"

    def __init__(self, websocket: WebSocket) -> None:
        super().__init__(websocket)
        self._dropped: dict[str, None] = {}
        """The ids whose contexts have ended early. The rest of their text is ignored."""

    async def handle(self, message: dict[str, Any]) -> None:
        id = context_id(message)
        if id in self._dropped:
            if not _more_follows(message):
                del self._dropped[id]
            return
        given = validate(Input, message)
        if id is None:
            raise RequestError("missing_parameter", "'context_id' is required.", "context_id")
        if given.cancel:
            self._cancel(id)
            return
        text = given.transcript or ""
        if not (context := await self._context_for(id, given, message)):
            return
        context.write(text, "transcript")
        delay = given.max_buffer_delay_ms
        if given.flush or (given.more and delay == 0):
            context.flush(answered=bool(given.flush))
        if not given.more:
            context.end()
        elif text and delay != 0:
            context.flush_after((delay or DEFAULT_BUFFER_DELAY_MS) / 1000)

    def interrupt(self, message: dict[str, Any]) -> Interruption:
        id = context_id(message)
        if id is not None and message.get("cancel") is True and self._cancel(id):
            self._drop_rest(id)  # until the cancel's own turn comes
        return "wait"

    def refuse(self, error: RequestError, message: dict[str, Any]) -> None:
        self.fail_context(error, context_id(message), _more_follows(message))

    def report(self, error: RequestError, id: str | None, more_text: bool) -> None:
        self.channel.post(error_message(error, id, self.id))
        if more_text and id is not None:
            self._drop_rest(id)

    async def _context_for(self, id: str, given: Input, message: dict[str, Any]) -> Context | None:
        """Return the context that takes the message, or None if there is nothing to do.

        Only a turn's first message sets its voice and format. The SDK's last one may name a stock
        voice and its own default format.
        """
        context = self.find(id)
        has_text = bool(given.transcript and given.transcript.strip())
        if context and not context.ended:
            capabilities = context.speech.resolved.capabilities
            style = given.generation_config.style(capabilities) if given.generation_config else {}
            if has_text and not context.speech.has_style(style):
                self.check_room()
                context.change(context.speech.restyled(style))
            return context
        if context and not has_text:
            return None  # the turn has been ended twice
        translation = await validate(Generation, message).translate(self.server.speech, True)
        speech = await self.settle(translation)
        return self.begin_turn(id, speech, Messages(id))

    def _cancel(self, id: str) -> bool:
        """Cancel a context in silence, since the SDK would give its `done` to the next context."""
        if context := self.find(id):
            self.cancel(context)
        return context is not None

    def _drop_rest(self, id: str) -> None:
        self._dropped[id] = None
        if len(self._dropped) > MAX_OPEN:
            del self._dropped[next(iter(self._dropped))]


def _more_follows(message: dict[str, Any]) -> bool:
    return message.get("continue") is True and message.get("cancel") is not True


router = APIRouter()


@router.websocket("/tts/websocket")
async def cartesia_socket(websocket: WebSocket) -> None:
    await CartesiaSession(websocket).serve()
