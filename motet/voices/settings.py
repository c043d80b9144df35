"""Defines the request fields that a stored voice can carry, for clients that send only a name."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from motet.errors import RequestError, unsupported
from motet.models.prompt import Capabilities
from motet.text.languages import find_language
from motet.text.pronunciations import MAX_PRONUNCIATIONS, MAX_SPOKEN, MAX_WRITTEN

MAX_NOTE = 2_000
"""The most characters in instructions, a transcript or a description."""

Note = Annotated[str, Field(max_length=MAX_NOTE)]
Language = Annotated[str, Field(max_length=100)]
Speed = Annotated[float, Field(ge=0.25, le=4)]
Volume = Annotated[float, Field(ge=0.1, le=4)]
Pronunciations = Annotated[
    dict[
        Annotated[str, Field(max_length=MAX_WRITTEN, pattern=r"\S")],
        Annotated[str, Field(max_length=MAX_SPOKEN)],
    ],
    Field(max_length=MAX_PRONUNCIATIONS),
]


class VoiceSettings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    language: Language | None = None
    """The language of requests that name none."""
    instructions: Note | None = None
    """The style of requests that give none."""
    speed: Speed | None = None
    """The tempo of requests that give none, from 0.25 to 4."""
    volume: Volume | None = None
    """The volume of requests that give none, from 0.1 to 4."""
    pronunciations: Pronunciations | None = None
    """Words, and what is said in their place. A request's own entries win over these."""

    def given_settings(self) -> dict[str, Any]:
        """Return the settings that have a value, by their field names."""
        return {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}


SETTINGS = tuple(VoiceSettings.model_fields)


def find_problem(name: str, value: Any, capabilities: Capabilities) -> RequestError | None:
    """Return the error that a request with this setting would get from the model, if any."""
    if name == "language" and value.strip().lower() in ("auto", ""):
        return None
    if name in ("language", "instructions") and name not in capabilities.supports:
        return unsupported(name)
    if name == "language":
        try:
            find_language(value, capabilities.languages)
        except RequestError as error:
            return error
    return None
