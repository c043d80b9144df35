"""The failures that motet explains in a sentence, with no traceback."""

FULL = "The server is full. Try again shortly."


class MotetError(Exception):
    """Base of every error whose message is meant for the user."""


class StartupError(MotetError):
    """The model or the server cannot start. The message names the cause and the way out."""


class RequestError(MotetError):
    """One request cannot be served.

    `code` is one of the API's error codes, and `param` the field at fault, if there is one.
    """

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code, message, param)
        self.code = code
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message
