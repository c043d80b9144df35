"""The output folder of a batch: its files, its manifest, and the record that lets a run resume.

The rows and the record are in SQLite, so that memory does not grow with their number. A file is
published in three steps: it is written under a staging name, recorded, and renamed. If a run is
killed before the second step, the file was not made. If it is killed after that, the next run does
the renaming. So no file is ever partial, and none is made twice.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from motet.errors import MotetError
from motet.library.batch.rows import Row

MANIFEST = "manifest.jsonl"
STATE_FOLDER = ".motet-batch"

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;  -- One run at a time. WAL then also works on a network drive.
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA temp_store = FILE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS made (
    file TEXT PRIMARY KEY, fingerprint, take, finish_reason, staged_as TEXT UNIQUE
);
CREATE TEMP TABLE rows (
    line INTEGER PRIMARY KEY, id, error, file TEXT, fingerprint, fields, key UNIQUE,
    characters, clip, done
);
CREATE INDEX temp.rows_by_file ON rows (file);
COMMIT;
"""
_TO_DO = "error IS NULL AND NOT done"


@dataclass(frozen=True, slots=True)
class Tally:
    """How many of the rows are in each state."""

    done: int
    failed: int
    to_do: int
    characters_to_do: int
    cut_short: int
    """How many rows are done, but have a `finish_reason` other than `stop`."""


class OutputFolder:
    """Use `open_folder`. Call `add` for each row, then `reuse_moved_rows`, then make the rest."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path = path
        self._staging = path / STATE_FOLDER / "staging"
        self._database = database
        self._staging.mkdir(exist_ok=True)
        self._recover()

    def add(self, row: Row) -> Row:
        """Take in a row. Return it, with an error if its file would replace another."""
        key, done = row.key, False
        if other := self._one("SELECT line FROM rows WHERE key = ?", key):
            problem = f"The id {row.id!r} is taken by line {other[0]}. Give each row its own."
            row, key = replace(row, error=row.error or problem), None
        if not row.error:
            path = self._path / row.file
            if made := self._one("SELECT fingerprint FROM made WHERE file = ?", row.file):
                done = made[0] == row.fingerprint and _has_audio(path)
            elif os.path.lexists(path):
                problem = f"{path} exists, and no batch made it. Move it, or use another id."
                row = replace(row, error=problem)
        self._database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *(row.line, row.id, _storable(row.error), row.file, row.fingerprint),
                *(json.dumps(row.fields), key, row.characters, row.clip, done),
            ),
        )
        return row

    def reuse_moved_rows(self) -> None:
        """Copy the audio of rows whose id alone has changed, as when a row is inserted above.

        One row's new name may be another's old one, so all are copied before any is published.
        """
        self._database.executescript("""
            CREATE TEMP TABLE spare AS SELECT *, NULL AS wanted_by FROM made WHERE NOT EXISTS
                (SELECT 1 FROM rows WHERE file = made.file AND fingerprint = made.fingerprint);
            CREATE INDEX temp.spare_by_fingerprint ON spare (fingerprint, wanted_by);
        """)
        for row in self.rows_to_do():
            # Someone who deletes a file wants a new take, and not a copy of an old one.
            same = "SELECT 1 FROM made WHERE file = ? AND fingerprint = ?"
            if self._one(same, row.file, row.fingerprint):
                continue
            free = "SELECT rowid, file FROM spare WHERE fingerprint = ? AND wanted_by IS NULL"
            spare = self._one(free, row.fingerprint)
            if spare and _has_audio(self._path / spare[1]):
                staged = self.staging_path()
                shutil.copyfile(self._path / spare[1], staged)
                claim = "UPDATE spare SET wanted_by = ?, staged_as = ? WHERE rowid = ?"
                self._database.execute(claim, (row.line, staged.name, spare[0]))
        self._database.executescript("""
            BEGIN;
            INSERT OR REPLACE INTO made
                SELECT rows.file, rows.fingerprint, take, finish_reason, staged_as
                FROM spare JOIN rows ON line = wanted_by;
            UPDATE rows SET done = 1 WHERE line IN (SELECT wanted_by FROM spare);
            COMMIT;
        """)
        self._recover()

    def rows_to_do(self) -> Iterator[Row]:
        columns, line = "line, id, file, fingerprint, characters, clip, fields", 0
        query = f"SELECT {columns} FROM rows WHERE line > ? AND {_TO_DO} ORDER BY line LIMIT 1"
        while found := self._one(query, line):
            line, id, file, fingerprint, characters, clip, fields = found
            yield Row(line, id, None, file, fingerprint, characters, clip, json.loads(fields))

    def tally(self) -> Tally:
        counts = self._one(f"""
            SELECT total(done), count(error), total({_TO_DO}), total(characters * ({_TO_DO})),
                total(done AND finish_reason != 'stop')
            FROM rows LEFT JOIN made USING (file)
        """)
        return Tally(*map(int, counts))

    def staging_path(self) -> Path:
        """Return a new name under which to write a file before it is published."""
        return self._staging / uuid.uuid4().hex

    async def publish(self, row: Row, staged: Path, take: dict[str, Any]) -> None:
        """Record a row's finished file, and rename it. `take` is what the manifest says of it."""
        with self._database:
            values = (
                row.file,
                row.fingerprint,
                json.dumps(take),
                take["finish_reason"],
                staged.name,
            )
            self._database.execute("INSERT OR REPLACE INTO made VALUES (?, ?, ?, ?, ?)", values)
        await asyncio.to_thread(staged.replace, self._path / row.file)
        self._database.execute("UPDATE rows SET done = 1 WHERE line = ?", (row.line,))
        self._append(_entry(row.line, row.id, None, row.file, json.dumps(take)))

    def fail(self, row: Row, error: str) -> None:
        update = "UPDATE rows SET error = ? WHERE line = ?"
        self._database.execute(update, (_storable(error), row.line))
        self._append(_entry(row.line, row.id, _storable(error)))

    def write_manifest(self) -> None:
        """Replace the manifest with a line for each row that is done or has failed, in order."""
        rows = self._database.execute(f"""
            SELECT line, id, error, file, take
            FROM rows LEFT JOIN made USING (file) WHERE NOT ({_TO_DO}) ORDER BY line
        """)
        staged = self._staging / MANIFEST
        with staged.open("w", encoding="utf-8") as file:
            file.writelines(_entry(*row) for row in rows)
        staged.replace(self._path / MANIFEST)

    def _recover(self) -> None:
        """Publish the staged files that were recorded, and delete the others."""
        with os.scandir(self._staging) as entries:
            for staged in map(Path, entries):
                if made := self._one("SELECT file FROM made WHERE staged_as = ?", staged.name):
                    staged.replace(self._path / Path(made[0]).name)
                else:
                    staged.unlink(missing_ok=True)

    def _append(self, entry: str) -> None:
        with (self._path / MANIFEST).open("a", encoding="utf-8") as file:
            file.write(entry)

    def _one(self, query: str, *parameters: object) -> Any:
        return self._database.execute(query, parameters).fetchone()


@contextmanager
def open_folder(path: Path) -> Iterator[OutputFolder]:
    """Hold the folder for one run. Inside the block, a failed write raises `MotetError`."""
    state = path / STATE_FOLDER
    try:
        if os.path.lexists(path / MANIFEST) and not state.is_dir():
            raise MotetError(
                f"{path / MANIFEST} exists, and no batch made it. Move it, or use another folder."
            )
        state.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(state / "made.sqlite", timeout=0)) as database:
            database.executescript(_SCHEMA)
            yield OutputFolder(path, database)
    except OSError as error:
        raise MotetError(f"Cannot write in {path}: {error.strerror}.") from None
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise MotetError(f"Another batch is writing in {path}. Wait for it to end.") from None
        raise MotetError(f"Cannot keep the batch's record in {state}: {error}.") from None


def _entry(line: int, id: str | None, error: str | None, file: str = "", take: str = "") -> str:
    """Return a line of the manifest. `take` is JSON."""
    result = {"error": error} if error else {"file": file, **json.loads(take)}
    entry = {"id": id, "line": line, **result}
    return json.dumps(entry, ensure_ascii=False) + "\n"


def _has_audio(path: Path) -> bool:
    """Whether the file exists and is not empty, which it can be after a power cut."""
    return path.is_file() and path.stat().st_size > 0


def _storable(message: str | None) -> str | None:
    """Replace any half of a surrogate pair that the message quotes, since UTF-8 cannot hold it."""
    return message and message.encode(errors="replace").decode()
