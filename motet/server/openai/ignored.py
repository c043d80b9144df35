"""The header that names the fields of a request that had no effect."""

from collections.abc import Sequence
from urllib.parse import quote

_MAX_FIELDS, _MAX_NAME = 16, 64


def ignored_fields_header(fields: Sequence[str]) -> dict[str, str]:
    """Return the header, or none if there are no fields. The caller's names are percent-encoded."""
    names = [quote(name[:_MAX_NAME], safe="", errors="replace") for name in fields[:_MAX_FIELDS]]
    return {"x-ignored-fields": ",".join(names)} if names else {}
