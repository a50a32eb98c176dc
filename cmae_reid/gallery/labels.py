"""Parsing the labels that callers give to a gallery, and mapping a variant spelling to the stored one."""

import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Real
from statistics import median_low
from typing import Any

from cmae_reid.arrays import format_label
from cmae_reid.data.labels import fold_label
from cmae_reid.errors import InputError
from cmae_reid.stores.entries import Entry, SearchFilter
from cmae_reid.stores.store import Store


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def to_list(values: Any) -> list[Any]:
    """Return the items of a collection, or a list of one scalar. Strings, bytes and paths are scalars."""
    return list(values) if _is_collection(values) else [values]


def parse_keys(keys: Any) -> list[str]:
    """Return one key or several as a list. A path is converted to its string."""
    parsed = [os.fspath(key) if isinstance(key, os.PathLike) else key for key in to_list(keys)]
    if invalid_keys := [key for key in parsed if not isinstance(key, str)]:
        raise InputError(f"Keys must be strings, but one is {invalid_keys[0]!r}.")
    return list(map(str, parsed))


def parse_labels(labels: Any) -> list[str]:
    """Return one label, several or None as a list of strings."""
    return [text for text in map(format_label, to_list(labels)) if text is not None]


def broadcast_column(values: Any, name: str, row_count: int, row_name: str = "code") -> list[Any]:
    """Return one value for each row, from a scalar for all rows or a collection of length `row_count`."""
    if not _is_collection(values):
        return [values] * row_count
    column = list(values)
    if len(column) != row_count:
        raise InputError(f"{name} has {len(column)} values for {row_count} {row_name}s. Give one, or one for each.")
    return column


def parse_areas(areas: Any, name: str, row_count: int) -> list[int | None]:
    """Return each row's number of pixels, or None where it is unknown."""
    column = broadcast_column(areas, name, row_count)
    for area in column:
        if area is not None and not (isinstance(area, Real) and 1 <= float(area) < math.inf):
            raise InputError(f"{name} must hold each image's number of pixels, but has {area!r}.")
    return [None if area is None else round(area) for area in column]


def compute_track_areas(areas: Sequence[int | None], groups: Iterable[Sequence[int]]) -> list[int | None]:
    """Return the median area of each group of rows, or None if any of its areas is unknown."""
    known_areas = [([area for row in rows if (area := areas[row])], len(rows)) for rows in groups]
    return [median_low(known) if len(known) == row_count else None for known, row_count in known_areas]


def clean_label(text: str) -> str | None:
    """Return a typed label in Unicode NFC, without redundant whitespace. An empty label is None."""
    return format_label(" ".join(unicodedata.normalize("NFC", text).split()) or None)


class Spellings:
    """Maps a person's or camera's name to the spelling that a store has for it. Call it while the store is locked."""

    def __init__(self, store: Store) -> None:
        self._store, self._revision = store, object()
        self._names: dict[str, str] = {}

    def resolve_pids(self, pids: Iterable[str]) -> dict[str, str]:
        """Map each name to a stored one that differs only in case, Unicode form or whitespace, or else to itself."""
        spellings = {pid: pid for pid in pids}
        new_pids = spellings.keys() - {entry.pid for entry in self._store.find_entries("pid", list(spellings))}
        if new_pids and self._revision != self._store.revision:
            self._names, self._revision = {}, self._store.revision
            self.record_write({entry.pid for entry in self._store.iterate_entries()}, self._revision)
        return spellings | {pid: self._names.get(fold_label(pid), pid) for pid in new_pids}

    def resolve_entry(self, entry: Entry) -> Entry:
        """Return the entry with the stored spellings of its person and camera."""
        if entry.pid is not None:
            entry = entry._replace(pid=self.resolve_pids([entry.pid])[entry.pid])
        if entry.camid is not None and (other := self._store.find_first_entry(SearchFilter(cameras=(entry.camid,)))):
            entry = entry._replace(camid=other.camid)
        return entry

    def record_write(self, pids: Iterable[str | None], previous_revision: object) -> None:
        """Add the names of entries that were just written, so that the next new name needs no scan of all entries."""
        if self._revision == previous_revision:
            self._revision = self._store.revision
            for pid in sorted(filter(None, pids)):
                self._names.setdefault(fold_label(pid), pid)
