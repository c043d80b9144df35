"""The failures that motet explains in a sentence, with no traceback."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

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


def refuse_windows() -> None:
    """Refuse to run on Windows. motet's processes pass sockets to each other, which needs POSIX."""
    if sys.platform == "win32":
        raise StartupError("Windows is not supported. Run motet inside WSL 2, which can use a GPU.")


def invalid(field: str, why: str) -> RequestError:
    """Build the error for a field with a wrong value."""
    return RequestError("invalid_value", f"Invalid '{field}': {why}.", field)


def unsupported(field: str) -> RequestError:
    """Build the error for a field that the loaded model cannot honour."""
    return RequestError("unsupported_parameter", f"This model does not take '{field}'.", field)


def explain(error: "ValidationError") -> RequestError:
    """Turn pydantic's first complaint into a request error. It never quotes the value."""
    first = error.errors(include_input=False, include_url=False)[0]
    field = str(first["loc"][0]) if first["loc"] else "body"
    if first["type"] == "missing":
        return RequestError("missing_parameter", f"'{field}' is required.", field)
    if first["type"] == "string_too_long" and field == "input":
        limit = first["ctx"]["max_length"]
        message = f"'input' has more than {limit:,} characters. Send it in parts."
        return RequestError("input_too_long", message, field)
    return invalid(field, first["msg"].replace("Input should", "it should", 1))
