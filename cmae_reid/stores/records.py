"""Entries as columns of a table: their JSON, and the tags for lookup and filtering."""

from collections.abc import Iterator, Sequence

import numpy as np

from cmae_reid.arrays import CACHE_CHUNK_SIZE, iterate_chunks
from cmae_reid.stores.entries import (
    Entry,
    SearchFilter,
    compute_erasure_tag,
    compute_person_tag,
    compute_tag,
    compute_tags,
)
from cmae_reid.stores.store import Field
from cmae_reid.stores.table import Table

ROW_COLUMNS = ("key", "pid", "camid", "digest", "time", "spans")
BITMAP_SIZE = 1 << 22


def find_tag_rows(column: np.ndarray, requested: np.ndarray) -> np.ndarray:
    """Return the rows of a column of tags that hold any of the requested tags."""
    if len(requested) <= 8 or len(column) < 1 << 14:
        return np.flatnonzero(np.isin(column, requested))
    # np.isin would sort the whole column. The low bits of a tag rule out most rows in one pass.
    row_filter = np.zeros(BITMAP_SIZE, bool)
    row_filter[requested & (BITMAP_SIZE - 1)] = True
    is_candidate = np.empty(len(column), bool)
    for part in iterate_chunks(len(column), 1, CACHE_CHUNK_SIZE):
        is_candidate[part] = row_filter[column[part] & (BITMAP_SIZE - 1)]
    rows = np.flatnonzero(is_candidate)
    return rows[np.isin(column[rows], requested)]


class EntryTable:
    """Entries in rows 0 to n − 1, aligned with `VectorIndex`. Each entry's JSON is a span of one column of bytes."""

    def __init__(self, table: Table) -> None:
        self._table = table
        for name in ("key", "pid", "camid", "digest"):
            table.declare_column(name, "<i8")
        table.declare_column("time", "<f8")
        table.declare_column("spans", "<i8", 2)
        table.declare_column("text", "|u1")

    def __len__(self) -> int:
        return len(self._table["key"])

    def _read_texts(self, rows: np.ndarray) -> list[bytes]:
        return [run.tobytes() for run in self._table["text"].read_ranges(self._table["spans"].take_rows(rows))]

    def read_entries(self, rows: np.ndarray) -> list[Entry]:
        """Return the entries at the (n,) row indices."""
        return Entry.parse_json_rows(self._read_texts(rows))

    def __iter__(self) -> Iterator[Entry]:
        for part in iterate_chunks(len(self), 1, values=1 << 14):
            yield from self.read_entries(np.arange(part.start, part.stop))

    def find_entries(self, field: Field, values: Sequence[str]) -> tuple[np.ndarray, list[Entry]]:
        """The rows that have one of these values, and their entries."""
        if not (values and len(self)):
            return np.empty(0, np.int64), []
        rows = find_tag_rows(self._table[field].read_all_rows(), compute_tags(field, values))
        entries, requested = self.read_entries(rows), set(values)
        same = [getattr(entry, field) in requested for entry in entries]  # Two values could share a tag.
        return rows[np.array(same, bool)], [entry for entry, kept in zip(entries, same, strict=True) if kept]

    def find_tagged_entries(self, key_tags: np.ndarray) -> dict[int, Entry]:
        """Return the entry under each of these (n,) tags of keys that has one."""
        tags = self._table["key"].read_all_rows()
        rows = find_tag_rows(tags, key_tags)
        return dict(zip(tags[rows].tolist(), self.read_entries(rows), strict=True))

    @property
    def has_erasure_tags(self) -> bool:
        """Whether the column "erasure" exists. A file that got its entries before format 5 has none."""
        return self._table.settings.get("has_erasure_tags", False)

    def find_by_erasure_tags(self, tags: np.ndarray) -> list[Entry]:
        """Return the entries whose `compute_erasure_tag` is one of the (n,) `tags`, if `has_erasure_tags`."""
        return self.read_entries(find_tag_rows(self._table["erasure"].read_all_rows(), tags))

    def find_nearest_in_time(self, times: np.ndarray, count: int) -> list[Entry]:
        """Return the `count` entries that are nearest to any of the (n,) `times`. Entries without a time come last."""
        if count >= len(self):
            return list(self)
        own_times, times = self._table["time"].read_all_rows(), np.sort(times)
        nearest_times = times[np.searchsorted((times[:-1] + times[1:]) / 2, own_times)] if len(times) > 1 else times
        return self.read_entries(np.argpartition(np.abs(own_times - nearest_times), count)[:count])

    def get_person_tags(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The `compute_person_tag` of these rows, or of all."""
        return self._table["pid"].read_all_rows() if rows is None else self._table["pid"].take_rows(rows)

    def compute_mask(self, search_filter: SearchFilter) -> np.ndarray:
        """Return a boolean mask of the rows that pass the filter."""
        mask = np.ones(len(self), bool)
        if search_filter.cameras:
            mask &= np.isin(self._table["camid"].read_all_rows(), compute_tags("camid", search_filter.cameras))
        for camid in search_filter.excluded:
            mask &= self._table["camid"].read_all_rows() != compute_tag("camid", camid)
        if search_filter.since is not None:
            mask &= self._table["time"].read_all_rows() >= search_filter.since
        if search_filter.until is not None:
            mask &= self._table["time"].read_all_rows() <= search_filter.until
        return mask

    def _append_texts(self, texts: Sequence[bytes]) -> None:
        edges = len(self._table["text"]) + np.cumsum([0, *map(len, texts)])
        self._table["spans"].append_rows(np.column_stack([edges[:-1], edges[1:]]))
        self._table["text"].append_rows(np.frombuffer(b"".join(texts), np.uint8))

    def append_entries(self, entries: Sequence[Entry]) -> None:
        if not len(self):
            self._table.declare_column("erasure", "<i8")
            self._table.settings["has_erasure_tags"] = True
        if self.has_erasure_tags:
            self._table["erasure"].append_rows(list(map(compute_erasure_tag, entries)))
        for field in ("key", "camid", "digest"):
            self._table[field].append_rows(compute_tags(field, (getattr(entry, field) for entry in entries)))
        self._table["pid"].append_rows([compute_person_tag(entry) for entry in entries])
        self._table["time"].append_rows([np.nan if entry.time is None else entry.time for entry in entries])
        self._append_texts([entry.to_json().encode() for entry in entries])

    def delete_rows(self, rows: np.ndarray) -> None:
        """Zero the rows' JSON immediately. The column is compacted once half of it is unused."""
        text, spans, settings = self._table["text"], self._table["spans"], self._table.settings
        for start, stop in spans.take_rows(rows).tolist():
            text.write_range(start, np.zeros(stop - start, np.uint8))
            settings["blank"] = settings.get("blank", 0) + stop - start
        for name in ROW_COLUMNS:
            self._table[name].delete_rows(rows)
        if self.has_erasure_tags:
            self._table["erasure"].delete_rows(rows)
        if settings.get("blank", 0) > len(text) // 2:
            texts = self._read_texts(np.arange(len(self)))
            text.truncate_rows(0)
            spans.truncate_rows(0)
            self._append_texts(texts)
            settings["blank"] = 0
