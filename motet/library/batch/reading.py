"""Reads the records of a JSON Lines or CSV file, one at a time."""

import csv
import difflib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TextIO

from motet.errors import MotetError, RequestError
from motet.library.files import unknown_encoding
from motet.speech.request import Options, SpeechRequest

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_DELIMITERS = (",", ";", "\t")
_NO_DELIMITER = "\x1f"
_LONGEST_CELL = 1 << 26  # characters, which is room for a clip as a data URI
_DECIMAL_COMMA = re.compile(r"\d+,\d\d?")  # Three digits after a comma may be thousands.


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    """The line of the file on which the record begins."""
    fields: dict[str, Any]
    problem: str | None = None
    """Why the record could not be read."""


def read_records(path: Path, encoding: str) -> Iterator[Record]:
    """Yield all but the empty records. A fault of the whole file raises `MotetError`."""
    extension = path.suffix.lower()
    if extension not in (*_JSON_LINES, *_TABLES):
        raise MotetError(
            f"Cannot tell the format of {path} from its name. "
            "Save the rows as .csv, .tsv or .jsonl (JSON Lines)."
        )
    try:
        with path.open(encoding=encoding, newline="") as file:
            read = _read_json_lines if extension in _JSON_LINES else _read_table
            yield from read(_lines(file), path)
    except OSError as error:
        raise MotetError(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise unknown_encoding(encoding) from None
    except UnicodeError:
        raise MotetError(
            f"{path} is not {encoding.upper()} text. Save it as UTF-8, or name its --encoding: "
            "cp1252, utf-16, shift_jis or another."
        ) from None


def _lines(file: TextIO) -> Iterator[str]:
    for line in file:
        if "\0" in line:  # UTF-16 without a byte order mark is also valid UTF-8.
            raise UnicodeError
        yield line.removeprefix("\ufeff")


def _read_json_lines(lines: Iterable[str], path: Path) -> Iterator[Record]:
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and (line in ("[", "{") or line.startswith("[{")):
            raise MotetError(
                f"{path} is one JSON document. Write JSON Lines instead: one whole object on "
                "each line, with no brackets around them and no commas between them."
            )
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            yield Record(number, {}, f"It is not valid JSON: {error.msg}, at column {error.colno}.")
        except (ValueError, RecursionError):
            yield Record(number, {}, "Its JSON is nested too deeply, or has too long a number.")
        else:
            if isinstance(fields, dict):
                yield Record(number, fields)
            else:
                yield Record(number, {}, 'It should be an object, such as {"input": "Hello."}.')


def _read_table(lines: Iterator[str], path: Path) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    header_line, header = _find_header(lines, path)
    delimiter, columns = _split_header(header, path)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        first = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            last = header_line + reader.line_num
            lost = f" Lines {first} to {last} were read as one row." if last > first else ""
            problem = "A quotation mark is misplaced. Quote the whole cell, and double those in it."
            yield Record(first, {}, problem + lost)
        else:
            if any(cell.strip() for cell in cells):
                yield _table_record(first, columns, cells, delimiter)


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str]:
    """Return the first line that has a cell, and its number. Excel may write `sep=;` above it."""
    for number, line in enumerate(lines, 1):
        if line.strip(',;"\t\r\n ') and not re.fullmatch(r"sep=.\s*", line):
            return number, line
    raise MotetError(f"{path} has no rows.")


def _split_header(header: str, path: Path) -> tuple[str, list[str]]:
    """Return the delimiter and the fields' names. The right delimiter gives a column `input`."""
    # With one column there is no delimiter, and a spreadsheet may leave any of them unquoted.
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        columns = ["_".join(name.lower().split()) for name in names]
        if "input" in columns or "turns" in columns:
            break
    else:
        raise MotetError(
            f"The first row of {path} must name the columns, and the text's column must be "
            f"'input'. That row is {header.strip()[:100]!r}."
        )
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise MotetError(f"{path} has two columns named {column!r}. Remove one.")
        is_field(column)  # A misspelt column is one error here, and not one for every row.
    return delimiter, columns


@lru_cache(maxsize=1024)
def is_field(name: str) -> bool:
    """Whether a name is `id` or a request field. Others are the user's own, such as notes.

    A name that is nearly a field's raises `MotetError`, since ignoring it would change the speech.
    """
    known = ["id", *SpeechRequest.model_fields]
    try:
        if name in known or not Options.parse({name: ""}).unknown_fields:
            return True
    except RequestError:  # Only a name that requests know, such as an alias, has wrong values.
        return True
    if meant := difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.8):
        raise MotetError(
            f"There is no field {name!r}. Write {meant[0]!r}, or give it a name that is less alike."
        )
    return False


def _table_record(line: int, columns: list[str], cells: list[str], delimiter: str) -> Record:
    fields, problem = {}, None
    for column, cell in itertools.zip_longest(columns, map(str.strip, cells)):
        if cell and column:
            fields[column] = cell if column in _text_fields() else _typed(cell)
        elif cell:
            problem = (
                f"The cell {cell[:40]!r} is under no column name. "
                f"If a text has {delimiter!r} in it, put that text in quotation marks."
            )
    return Record(line, fields, problem)


@cache
def _text_fields() -> set[str]:
    """Return the fields whose cells stay text, even if they look like numbers."""
    texts = {"id", "speaker", "instruct"}
    for name, schema in SpeechRequest.model_json_schema()["properties"].items():
        if any(choice.get("type") == "string" for choice in schema.get("anyOf", [schema])):
            texts.add(name)
    return texts


def _typed(cell: str) -> object:
    """Read a number, a truth value or JSON. Other text is left for the request's check to name."""
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    return cell
