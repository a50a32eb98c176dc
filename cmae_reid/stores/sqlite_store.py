"""A gallery in one SQLite file, which changes in place and in transactions, or only in memory."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid.arrays import iterate_chunks
from cmae_reid.errors import StorageError
from cmae_reid.serialization.atomic_write import (
    check_output_path,
    check_writable,
    delete_partial_copies,
    lock_file,
)
from cmae_reid.serialization.container import read_container
from cmae_reid.stores.approximate_index import RowMask
from cmae_reid.stores.block_file import BlockFile, is_database
from cmae_reid.stores.entries import Entry, SearchFilter
from cmae_reid.stores.legacy_gallery import read_legacy_gallery
from cmae_reid.stores.records import EntryTable, find_tag_rows
from cmae_reid.stores.store import (
    Field,
    SearchParameters,
    Store,
    create_settings,
    detect_file_kind,
    get_change_metadata,
)
from cmae_reid.stores.table import Column, Table
from cmae_reid.stores.vectors import VectorIndex

# A search by person requests this many entries for each of k people, and a surplus from the same scan.
ENTRIES_PER_PERSON, SPARE_PER_PERSON = 2, 30


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return an id that changes when the file at this path is replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _read_revision(path: Path) -> str:
    if not is_database(path):
        with read_container(path).read_part("gallery") as state:
            return state["revision"]
    with closing(BlockFile(path)) as file, file.begin_transaction("read"):
        return file.read_head()[0]


class SQLiteStore(Store):
    """A gallery that reads its file lazily, and sees other writers' commits while it has a path.

    A live store writes each change to the file. Any other loads everything into memory at its first change, closes
    the file, and writes only in `save_to`.
    """

    def __init__(self, dim: int = 1, path: Path | None = None, live: bool = False) -> None:
        self._lock = threading.RLock()
        self._attach_table(Table(create_settings(dim)))
        self.name = str(path or "This gallery")
        self._path, self._is_write_through = path and path.resolve(), live
        self._file: BlockFile | None = None
        self._file_id: tuple[int, int] | None = None
        self._in_transaction = False  # Nested contexts share one transaction.
        self._revisions: dict[Path, str | None] = {}  # Each file as it was when loaded or last saved.

    @classmethod
    def open(cls, path: Path, live: bool, dim: int | None = None) -> SQLiteStore:
        """Open the file. With `dim` it need not exist, and the first write creates it."""
        store = cls(dim or 1, path, live)
        if dim is None or path.exists():
            store._open_file()
            with store.lock_for_reading():
                store._revisions[path.resolve()] = store._table.revision
        return store

    def _open_file(self) -> None:
        assert self._path
        identity = _get_file_id(self._path)
        self.close()
        if is_database(self._path):
            file = BlockFile(self._path)
            file.check_format()
            self._attach_table(Table(create_settings(1)))
            self._file = file
        else:
            old = read_legacy_gallery(self._path)
            self._attach_table(Table(old.settings))
            self._records.append_entries(old.entries)
            self._vectors.append_codes(old.codes)
            self.write_model(old.model)
            self._table.revision = old.revision
        self._file_id = identity

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._file = self._file_id = None

    @contextmanager
    def _begin_transaction(self, action: str) -> Iterator[None]:
        if self._path and _get_file_id(self._path) not in (None, self._file_id):
            self._open_file()
        with self._file.begin_transaction(action) if self._file else nullcontext():
            dim = self.settings["dim"]
            if self._file and self._table.reload_from_file(self._file):
                if self.settings["dim"] != dim:
                    self._attach_table(self._table)
                self._invalidate_caches()
            self._in_transaction = True
            try:
                yield
            finally:
                self._in_transaction = False

    @contextmanager
    def lock_for_reading(self) -> Iterator[None]:
        with self._lock, nullcontext() if self._in_transaction else self._begin_transaction("read"):
            yield

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        if self._is_write_through:
            with self._write_through():
                yield
        else:
            self._detach_file()
            with self._lock:
                yield
                self._vectors.build_index()

    def limit_caches(self) -> AbstractContextManager[None]:
        return self._table.limit_caches()

    def _detach_file(self) -> None:
        with self._lock:
            if self._path:
                with self.lock_for_reading():
                    self._table.detach_file()
                self.close()
                self._path = None

    @contextmanager
    def _write_through(self) -> Iterator[None]:
        assert self._path
        with self._lock:
            if self._in_transaction:
                yield
                return
        # Take the file lock first, so that other threads can search while this one waits for another writer.
        with lock_file(self._path), self._lock:
            flushing = False
            try:
                with self._begin_transaction("write"):
                    yield
                    if self._file and self._table.is_dirty:
                        flushing = True
                        self._flush_table(self._file, everything=False)
                if not self._file:  # A new gallery, or one of an old format.
                    self._create_file(self._path)
            except BaseException:
                if flushing or not self._file or self._table.is_dirty:  # The in-memory state has uncommitted changes.
                    self.close()
                    self._attach_table(Table(create_settings(self.settings["dim"])))
                raise

    def _flush_table(self, file: BlockFile, everything: bool) -> None:
        self.settings.update(get_change_metadata(), effort=self.effort and self.effort.to_state())
        self._table.flush_columns(file, everything)

    def _create_file(self, path: Path) -> None:
        """Write a new file, and replace `path` atomically once it is complete."""
        delete_partial_copies(path)
        self._vectors.update_compressed_codes()
        with BlockFile.create_file(path) as file:
            self._flush_table(file, everything=True)

    def save_to(self, path: Path, overwrite: bool = False) -> None:
        """Write this gallery to the file, unless that would overwrite another writer's changes."""
        path = path.resolve()
        if self._is_write_through:
            if self._path and path != self._path:
                SQLiteStore.open(self._path, live=False).save_to(path, overwrite)
            return
        check_writable(path)
        self._detach_file()
        with lock_file(path), self._lock:
            if detect_file_kind(path) == "model":
                raise StorageError(f"{path} is a model, and a gallery would replace it. Choose another name.")
            check_output_path(path, "a gallery", lambda existing: detect_file_kind(existing) == "gallery")
            known = self._revisions.get(path) if path.exists() and not overwrite else None
            if not (known or overwrite) and detect_file_kind(path) == "gallery":
                SQLiteStore.open(path, live=False).close()  # Names the cause if it is another program's database.
                raise StorageError(f"{path} is another gallery. To replace it and its entries, give overwrite=True.")
            if known and known != _read_revision(path):
                raise StorageError(f"{path} has changed since it was loaded. Load it again, or save elsewhere.")
            try:
                self._write_file(path, only_changes=bool(known) and known == self._table.revision)
            except BaseException:
                self._table.revision = None  # The record of which blocks are dirty is no longer valid.
                raise
            self._revisions[path] = self._table.revision

    def _write_file(self, path: Path, only_changes: bool) -> None:
        if not is_database(path):
            return self._create_file(path)
        delete_partial_copies(path)
        self._vectors.update_compressed_codes()
        with closing(BlockFile(path)) as file:
            file.check_format()
            with file.begin_transaction("write"):
                self._flush_table(file, everything=not only_changes)

    def _attach_table(self, table: Table) -> None:
        table.declare_column("model", "|u1")
        table.declare_column("barred", "<i8")
        self._table, self._records, self._vectors = table, EntryTable(table), VectorIndex(table)
        self._last_filter: tuple[SearchFilter, RowMask] | None = None
        self._matched_filters: set[SearchFilter] = set()
        self._revision = object()

    def _invalidate_caches(self) -> None:
        self._last_filter, self._matched_filters = None, set()
        self._revision = object()
        self._vectors.invalidate_index()

    @property
    def settings(self) -> dict[str, Any]:
        return self._table.settings

    @property
    def revision(self) -> object:
        return self._revision

    def __len__(self) -> int:
        return len(self._records)

    def iterate_entries(self) -> Iterator[Entry]:
        return iter(self._records)

    def find_entries(self, field: Field, values: Sequence[str]) -> list[Entry]:
        return self._records.find_entries(field, values)[1]

    def find_by_erasure_tags(self, tags: Collection[int]) -> list[Entry]:
        if self._records.has_erasure_tags:
            return self._records.find_by_erasure_tags(np.array(list(tags), np.int64))
        return super().find_by_erasure_tags(tags)

    def sample_entries(self, count: int) -> tuple[list[Entry], np.ndarray]:
        tags = self._table["key"].read_all_rows()
        rows = np.argpartition(tags, count)[:count] if count < len(tags) else np.arange(len(tags))
        rows = rows[np.argsort(tags[rows])]
        return self._records.read_entries(rows), self._table["codes"].take_rows(rows)

    def read_codes(self, keys: Sequence[str]) -> np.ndarray:
        rows, entries = self._records.find_entries("key", keys)
        row_of = {entry.key: row for entry, row in zip(entries, rows, strict=True)}
        return self._table["codes"].take_rows(np.array([row_of[key] for key in keys], np.int64))

    def _delete_rows(self, keys: Sequence[str]) -> None:
        if len(rows := self._records.find_entries("key", keys)[0]):
            self._records.delete_rows(rows)
            self._vectors.delete_rows(rows)

    def put_entries(self, entries: Sequence[Entry], codes: np.ndarray) -> None:
        self._delete_rows([entry.key for entry in entries])
        self._records.append_entries(entries)
        self._vectors.append_codes(codes)
        self._vectors.update_compressed_codes()
        self._invalidate_caches()

    def delete_entries(self, keys: Sequence[str]) -> None:
        self._delete_rows(keys)
        self._vectors.update_compressed_codes()
        self._invalidate_caches()

    def clear_entries(self, dim: int) -> None:
        """Delete every entry, so that the store can take codes of `dim` values."""
        self.delete_entries([entry.key for entry in self._records])
        self.settings.update(dim=dim, calibration=None)
        self._attach_table(self._table)

    @property
    def entry_table(self) -> EntryTable:
        """The entries, for lookups that only a file supports."""
        return self._records

    def get_log(self, width: int) -> Column:
        """Return the log of `link`, whose rows are `width` integers. It is committed with the entries."""
        self._table.declare_column("log", "<i8", width)
        return self._table["log"]

    def set_recall(self, recall: float | None) -> None:
        self.settings["recall"] = recall
        self._vectors.reset_calibration()
        self._vectors.update_compressed_codes()

    def calibrate_recall(self, probes: np.ndarray) -> None:
        self._vectors.update_compressed_codes()  # A gallery of an old format has no compressed rows yet.
        self._vectors.calibrate_recall(probes)

    @property
    def effort(self) -> SearchParameters | None:
        return self._vectors.effort

    def has_entries(self, search_filter: SearchFilter) -> bool:
        if search_filter not in self._matched_filters and self._records.compute_mask(search_filter).any():
            self._matched_filters.add(search_filter)
        return search_filter in self._matched_filters

    def find_first_entry(self, search_filter: SearchFilter) -> Entry | None:
        rows = np.flatnonzero(self._records.compute_mask(search_filter))[:1]
        return self._records.read_entries(rows)[0] if len(rows) else None

    def count_untimed(self) -> int:
        return int(np.isnan(self._table["time"].read_all_rows()).sum())

    def _get_row_mask(self, search_filter: SearchFilter) -> RowMask | None:
        if not search_filter:
            return None
        if self._last_filter is None or self._last_filter[0] != search_filter:
            self._last_filter = search_filter, RowMask(self._records.compute_mask(search_filter))
        return self._last_filter[1]

    def search_entries(
        self, probes: np.ndarray, k: int, by_person: bool, search_filter: SearchFilter
    ) -> tuple[list[Entry], np.ndarray]:
        allowed = self._get_row_mask(search_filter)
        k = min(k, len(self) if allowed is None else allowed.count)
        if not (k and len(probes)):
            return [], np.empty((len(probes), k), np.float32)
        rows, distances = (self._search_people if by_person else self._vectors.find_nearest)(probes, k, allowed)
        return self._records.read_entries(rows.ravel()), distances

    def _search_people(self, probes: np.ndarray, k: int, allowed: RowMask | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest entry of each of k people. The depth doubles for the probes that have fewer."""
        available = len(self) if allowed is None else allowed.count
        rows, distances = np.empty((len(probes), k), np.int64), np.empty((len(probes), k), np.float32)
        pending, depth, counted = list(range(len(probes))), ENTRIES_PER_PERSON * k, False
        while pending:
            batch, pending, surplus = pending, [], SPARE_PER_PERSON * k
            for part in iterate_chunks(len(batch), depth + surplus):
                found, found_distances = self._vectors.find_nearest(
                    probes[batch[part]], min(depth, available), allowed, surplus
                )
                people = self._records.get_person_tags(found.clip(0))
                for index, probe in enumerate(batch[part]):
                    first = np.unique(people[index, found[index] >= 0], return_index=True)[1]
                    best = np.sort(first)[:k]
                    rows[probe, : len(best)], distances[probe, : len(best)] = (
                        found[index, best],
                        found_distances[index, best],
                    )
                    if len(best) < k:
                        pending.append(probe)
            if pending and not counted:  # There may be fewer than k people. Counting is slow, so it is deferred.
                people = self._records.get_person_tags()
                k, counted = min(k, len(np.unique(people if allowed is None else people[allowed.mask]))), True
            depth = 2 * (depth + surplus)
        return rows[:, :k], distances[:, :k]

    def read_model(self) -> np.ndarray:
        return self._table["model"].copy_range(0, len(self._table["model"]))

    def write_model(self, packed: bytes) -> None:
        self._table["model"].replace_rows(np.frombuffer(packed, np.uint8))

    def find_tombstones(self, among: np.ndarray | None = None) -> np.ndarray:
        tombstoned = self._table["barred"].read_all_rows()
        return tombstoned.copy() if among is None else tombstoned[find_tag_rows(tombstoned, among)]

    def add_tombstones(self, tags: np.ndarray) -> None:
        self._table["barred"].append_rows(np.setdiff1d(tags, self.find_tombstones(tags)))

    def remove_tombstones(self, tags: np.ndarray) -> None:
        self._table["barred"].delete_rows(find_tag_rows(self._table["barred"].read_all_rows(), tags))

    def verify_checksums(self) -> None:
        for column in self._table.columns.values():
            column.verify_checksums()
