"""A SQLite file of numbered blocks of bytes. SQLite provides transactions, and checksums detect corruption."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cmae_reid.errors import StorageError
from cmae_reid.serialization.atomic_write import lock_file, replace_atomically
from cmae_reid.serialization.container import FORMAT_VERSION, check_version, create_corruption_error

APPLICATION_ID = int.from_bytes(b"CMAE", "big")
PAGE_BYTES = 4096
BUSY_TIMEOUT_SECONDS = 600
JOURNAL_TIMEOUT_SECONDS = 30
HEAD = "head"
CHECKSUMS = -1  # The number of the block that lists the checksums of a column's other blocks.

# SQLite keeps the start of a row among other rows, and can leave copies behind when it moves them. The rest goes to
# pages of its own, which secure_delete overwrites. A page of padding puts all of the data there.
SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE blocks (name TEXT, number INTEGER, padding BLOB, data BLOB, PRIMARY KEY (name, number));
"""


def _open_connection(path: Path, timeout: float) -> sqlite3.Connection:
    """Open an existing file. Threads may share the connection if they hold a lock."""
    _discard_foreign_journal(path.resolve())
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)


def _discard_foreign_journal(path: Path) -> None:
    """Delete a killed writer's journal if the file is intact without it.

    SQLite applies a journal to whatever file has the name, which would corrupt a backup that was restored meanwhile.
    """
    journal = path.with_name(f"{path.name}-journal")
    if journal.exists():
        with suppress(StorageError, OSError), lock_file(path, JOURNAL_TIMEOUT_SECONDS):
            if journal.exists() and _is_intact(path):
                journal.unlink()


def _is_intact(path: Path) -> bool:
    """Return whether the file, read without its journal, is exactly one complete state of a gallery."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            file = BlockFile.__new__(BlockFile)
            file.path, file._connection = path, connection
            block_count = 1
            for name, column in (file.read_head()[1] or {})["columns"].items():
                checksums = np.frombuffer(file.read_block(name, CHECKSUMS, column["checksum"]), "<u8").tolist()
                for number, checksum in enumerate(checksums):
                    file.read_block(name, number, checksum)
                block_count += 1 + len(checksums)
            queries = "PRAGMA integrity_check", "PRAGMA page_count", "SELECT count(*) FROM blocks"
            results = [connection.execute(query).fetchone()[0] for query in queries]
    except sqlite3.Error, StorageError, UnicodeDecodeError:
        return False
    return results == ["ok", path.stat().st_size / PAGE_BYTES, block_count]


def is_database(path: Path) -> bool:
    """Test through SQLite, because closing any other descriptor of the file would release this process's locks."""
    try:
        with closing(_open_connection(path, 0)) as connection:
            return bool(connection.execute("PRAGMA page_count").fetchone()[0])
    except sqlite3.Error as error:
        return error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
    except UnicodeDecodeError:  # SQLite's error message quotes the bytes of a corrupt schema.
        return True


class BlockFile:
    """Blocks keyed by name and number, and one JSON head. The caller stores each block's checksum."""

    def __init__(self, path: Path, shown_as: Path | None = None) -> None:
        self.path = shown_as or path
        with self._translate_errors("read"):
            self._connection = _open_connection(path, BUSY_TIMEOUT_SECONDS)
            for setting in ("secure_delete = ON", "synchronous = EXTRA", "trusted_schema = OFF"):
                self._connection.execute(f"PRAGMA {setting}")

    @classmethod
    @contextmanager
    def create_file(cls, path: Path) -> Iterator[BlockFile]:
        """Yield a new, empty file in a transaction. It replaces `path` when the context exits."""
        with replace_atomically(path) as partial, closing(cls(partial, path)) as file:
            with file._translate_errors("write"):
                file._connection.executescript(f"PRAGMA journal_mode = MEMORY; {SCHEMA}")
            with file.begin_transaction("write"):
                yield file
            # SQLite would apply the journal of a deleted gallery to the new one.
            path.with_name(f"{path.name}-journal").unlink(missing_ok=True)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            cause = getattr(error, "sqlite_errorname", "")
            if cause.startswith("SQLITE_BUSY"):
                raise StorageError(f"Another program has kept {self.path} busy for too long. Try again.") from None
            if cause.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM")):
                raise StorageError(f"Cannot {action} {self.path}: {error}. Nothing there was changed.") from None
            raise create_corruption_error(self.path, error) from None

    @contextmanager
    def begin_transaction(self, action: str) -> Iterator[None]:
        """Begin a "read" transaction, which sees one snapshot, or an atomic "write" transaction."""
        with self._translate_errors(action):
            try:
                self._connection.execute("BEGIN IMMEDIATE" if action == "write" else "BEGIN")
                yield
                self._connection.commit()
            finally:
                self._connection.rollback()

    def check_format(self) -> None:
        """Refuse another program's database, and a later release's gallery."""
        with self._translate_errors("read"):
            if self._connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise StorageError(f"{self.path} is damaged or is another program's database. Check the path.")
            check_version(self._connection.execute("PRAGMA user_version").fetchone()[0], self.path)

    def _select_block(self, name: str, number: int) -> bytes:
        query = "SELECT data FROM blocks WHERE name = ? AND number = ?"
        row = self._connection.execute(query, (name, number)).fetchone()
        if row is None or not isinstance(row[0], bytes):
            raise create_corruption_error(self.path, f"a block of its {name} is missing")
        return row[0]

    def read_block(self, name: str, number: int, checksum: int) -> bytes:
        data = self._select_block(name, number)
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise create_corruption_error(self.path, f"a block of its {name} has the wrong checksum")
        return data

    def write_block(self, name: str, number: int, data: bytes) -> int:
        """Write the block, and return its checksum."""
        statement = "INSERT OR REPLACE INTO blocks VALUES (?, ?, zeroblob(?), ?)"
        self._connection.execute(statement, (name, number, PAGE_BYTES, data))
        return xxhash.xxh3_64_intdigest(data)

    def truncate_blocks(self, name: str, blocks: int) -> None:
        self._connection.execute("DELETE FROM blocks WHERE name = ? AND number >= ?", (name, blocks))

    def clear_blocks(self) -> None:
        self._connection.execute("DELETE FROM blocks")

    def read_head(self, known_revision: str | None = None) -> tuple[str, dict[str, Any] | None]:
        """Return the head's checksum, and its content unless that checksum equals the given one."""
        data = self._select_block(HEAD, 0)
        checksum, text = data[:8], data[8:]
        if xxhash.xxh3_64_digest(text) != checksum:
            raise create_corruption_error(self.path, "its head has the wrong checksum")
        return checksum.hex(), None if checksum.hex() == known_revision else json.loads(text)

    def write_head(self, head: dict[str, Any]) -> str:
        """Write the head, and return its checksum."""
        text = json.dumps(head).encode()
        checksum = xxhash.xxh3_64_digest(text)
        self.write_block(HEAD, 0, checksum + text)
        self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        return checksum.hex()
