"""Named columns and settings in the blocks of a file. A block is read or written only when it is used."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cmae_reid.stores.block_file import CHECKSUMS, BlockFile

BLOCK_BYTES = 1 << 16
CACHE_BYTES = 4 << 30  # Beyond this size, a column's blocks are read from the file on each access.
LIMITED_CACHE_BYTES = 16 << 20  # The same inside `Table.limit_caches`.
MAX_READ_AHEAD = 256  # In blocks. Reading them takes far less time than an exact search of them.


class Column:
    """Rows of one dtype and shape. With no file, all of them are in memory.

    With a file, a prefix of the blocks is cached, and each read from the file extends it. So a single read is cheap,
    and a process that reads often soon caches the whole column.
    """

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...] = ()) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self._rows_per_block = max(1, BLOCK_BYTES // (np.dtype(dtype).itemsize * math.prod(shape)))
        self.max_cache_bytes = CACHE_BYTES
        self._row_count = 0
        self._file: BlockFile | None = None
        self._checksums: list[int] = []
        self._root_checksum: int | None = None  # The checksum of the checksums.
        self._memory = np.empty((0, self._rows_per_block, *shape), dtype)
        self._cached_block_count = 0  # The number of blocks of `_memory` that are filled.
        self._read_end = 0  # The end of the rows that `read_range` has read.
        self._dirty_blocks: set[int] = set()
        self._uncached_dirty_blocks: dict[int, np.ndarray] = {}  # Changed blocks that are not in `_memory`.

    def __len__(self) -> int:
        return self._row_count

    @property
    def is_dirty(self) -> bool:
        """Whether it differs from the file that it was last loaded from or written to."""
        return (
            self._root_checksum is None
            or bool(self._dirty_blocks)
            or self._count_blocks(self._row_count) != len(self._checksums)
        )

    @property
    def is_cacheable(self) -> bool:
        """Whether all blocks are in memory, or will be after enough reads."""
        return self._count_blocks(self._row_count) <= max(self._cached_block_count, self.max_cache_bytes // BLOCK_BYTES)

    def _count_blocks(self, rows: int) -> int:
        return -(-rows // self._rows_per_block)

    @property
    def _cached_rows(self) -> np.ndarray:
        return self._memory.reshape(-1, *self.shape)[
            : min(self._row_count, self._cached_block_count * self._rows_per_block)
        ]

    def _get_block(self, number: int) -> np.ndarray:
        """The last block may lack its unused rows."""
        if number < self._cached_block_count:
            return self._memory[number]
        if number in self._uncached_dirty_blocks:
            return self._uncached_dirty_blocks[number]
        assert self._file
        data = self._file.read_block(self.name, number, self._checksums[number])
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape)

    def _get_writable_block(self, number: int) -> np.ndarray:
        if number >= self._cached_block_count and number not in self._uncached_dirty_blocks:
            block = np.zeros(self._memory.shape[1:], self.dtype)
            if number < self._count_blocks(self._row_count):
                stored = self._get_block(number)
                block[: len(stored)] = stored
            self._uncached_dirty_blocks[number] = block
        self._dirty_blocks.add(number)
        return self._get_block(number)

    def _reserve_blocks(self, blocks: int) -> None:
        """Grow the buffer. The OS commits its unused pages lazily."""
        if blocks > len(self._memory):
            capacity = 2 * max(blocks, min(self._count_blocks(self._row_count), CACHE_BYTES // BLOCK_BYTES))
            grown = np.empty((capacity, *self._memory.shape[1:]), self.dtype)
            grown[: self._cached_block_count] = self._memory[: self._cached_block_count]
            self._memory = grown

    def _cache_blocks(self, blocks: int) -> None:
        """Load this many leading blocks into memory."""
        blocks = min(blocks, self._count_blocks(self._row_count))
        self._reserve_blocks(blocks)
        for number in range(self._cached_block_count, blocks):
            block = self._get_block(number)
            self._memory[number, : len(block)] = block
            self._uncached_dirty_blocks.pop(number, None)
            self._cached_block_count += 1

    def _prefetch_blocks(self, blocks: int) -> None:
        """Extend the cache by the size of the last read, or by more after many reads."""
        step = max(blocks, min(self._cached_block_count, MAX_READ_AHEAD))
        self._cache_blocks(min(self._cached_block_count + step, self.max_cache_bytes // BLOCK_BYTES))

    def _group_by_block(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Group the rows by block, with their indices in `rows`."""
        order = rows.argsort()
        numbers, starts = np.unique(rows[order] // self._rows_per_block, return_index=True)
        return zip(numbers.tolist(), np.split(order, starts)[1:], strict=True)

    def _split_range(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """Split a range of rows by block, with each part's slice of the block and of the range."""
        for number in range(start // self._rows_per_block, self._count_blocks(stop)):
            offset = number * self._rows_per_block
            first, last = max(start, offset), min(stop, offset + self._rows_per_block)
            yield number, slice(first - offset, last - offset), slice(first - start, last - start)

    def read_all_rows(self) -> np.ndarray:
        """Return every row, as a view that is valid until the next write."""
        self._cache_blocks(self._count_blocks(self._row_count))
        return self._cached_rows

    def read_range(self, start: int, stop: int) -> np.ndarray:
        """Return a range of rows, as a view if they are cached. The first sequential pass does not fill the cache."""
        if self._cached_block_count * self._rows_per_block < stop <= self._read_end:
            self._prefetch_blocks(
                self._count_blocks(stop) - max(self._cached_block_count, start // self._rows_per_block)
            )
        self._read_end = max(self._read_end, stop)
        return (
            self._cached_rows[start:stop]
            if stop <= self._cached_block_count * self._rows_per_block
            else self.copy_range(start, stop)
        )

    def read_ranges(self, spans: np.ndarray) -> list[np.ndarray]:
        """Return the rows of each (start, stop) of the (ranges, 2) spans."""
        if len(spans) and spans.max() > len(self._cached_rows):
            self._prefetch_blocks(len(np.unique(spans[:, 0] // self._rows_per_block)))
        held = self._cached_rows
        return [
            held[start:stop] if stop <= len(held) else self.copy_range(start, stop) for start, stop in spans.tolist()
        ]

    def copy_range(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of a range of rows, without caching them."""
        run = np.empty((stop - start, *self.shape), self.dtype)
        for number, in_block, in_run in self._split_range(start, stop):
            run[in_run] = self._get_block(number)[in_block]
        return run

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        """A copy of these rows, which is of shape (*rows.shape, *self.shape)."""
        if not rows.size or rows.max() < self._cached_block_count * self._rows_per_block:
            return self._cached_rows.take(rows, axis=0)
        flat_rows, blocks_read = rows.ravel(), 0
        values = np.empty((rows.size, *self.shape), self.dtype)
        for number, indices in self._group_by_block(flat_rows):
            values[indices] = self._get_block(number)[flat_rows[indices] % self._rows_per_block]
            blocks_read += number >= self._cached_block_count
        self._prefetch_blocks(min(blocks_read, MAX_READ_AHEAD))
        return values.reshape(*rows.shape, *self.shape)

    def write_range(self, start: int, values: np.ndarray) -> None:
        """Overwrite a range of rows, which may extend the column."""
        stop = start + len(values)
        for number, in_block, in_run in self._split_range(start, stop):
            if self._file is None and number == self._cached_block_count:
                self._reserve_blocks(self._count_blocks(stop))
                self._cached_block_count += 1
            self._get_writable_block(number)[in_block] = values[in_run]
        self._row_count = max(self._row_count, stop)

    def append_rows(self, values: Any) -> None:
        self.write_range(self._row_count, np.asarray(values, self.dtype))

    def truncate_rows(self, count: int) -> None:
        """Keep this many leading rows."""
        if count == self._row_count:
            return
        blocks = self._count_blocks(count)
        if count % self._rows_per_block:
            self._get_writable_block(blocks - 1)  # The last block must be rewritten without the removed rows.
        self._row_count, self._cached_block_count = count, min(self._cached_block_count, blocks)
        self._dirty_blocks = {number for number in self._dirty_blocks if number < blocks}
        self._uncached_dirty_blocks = {
            number: block for number, block in self._uncached_dirty_blocks.items() if number < blocks
        }

    def replace_rows(self, values: Any) -> None:
        self.truncate_rows(0)
        self.append_rows(values)

    def delete_rows(self, rows: np.ndarray) -> None:
        """Delete these rows by moving the last rows into the gaps. Columns of equal length stay aligned."""
        count = self._row_count - len(rows)
        gaps, last = rows[rows < count], np.setdiff1d(np.arange(count, self._row_count), rows)
        for number, indices in self._group_by_block(gaps):
            moved = self.take_rows(last[indices])
            self._get_writable_block(number)[gaps[indices] % self._rows_per_block] = moved
        self.truncate_rows(count)

    def detach_file(self) -> None:
        """Load every block, and stop using the file."""
        self.read_all_rows()
        self._file = None

    def reload_from_file(self, file: BlockFile, rows: int, root: int) -> None:
        """Load the file's current state. Only the cached blocks whose checksums differ are read again."""
        self._file = file
        if root == self._root_checksum:
            return
        earlier = self._checksums
        self._checksums = np.frombuffer(file.read_block(self.name, CHECKSUMS, root), "<u8").tolist()
        self._row_count, self._root_checksum = rows, root
        cached, self._cached_block_count = min(self._cached_block_count, len(self._checksums)), 0
        for number in range(cached):
            if self._checksums[number] != earlier[number]:
                block = self._get_block(number)
                self._memory[number, : len(block)] = block
        self._cached_block_count = cached

    def flush_blocks(self, file: BlockFile, everything: bool) -> int:
        """Write the dirty blocks, or all blocks, and return the checksum of their checksums."""
        blocks = self._count_blocks(self._row_count)
        if everything or self.is_dirty:
            self._checksums = (self._checksums + [0] * blocks)[:blocks]
            for number in range(blocks) if everything else sorted(self._dirty_blocks):
                used = self._get_block(number)[: self._row_count - number * self._rows_per_block]
                self._checksums[number] = file.write_block(self.name, number, used.tobytes())
            file.truncate_blocks(self.name, blocks)
            self._root_checksum = file.write_block(self.name, CHECKSUMS, np.array(self._checksums, "<u8").tobytes())
            self._dirty_blocks, self._uncached_dirty_blocks = set(), {}
        assert self._root_checksum is not None
        return self._root_checksum

    def verify_checksums(self) -> None:
        """Check every block of the file against its checksum."""
        if self._file:
            for number, checksum in enumerate(self._checksums):
                self._file.read_block(self.name, number, checksum)


class Table:
    """Columns and settings. The head holds the settings and each column's checksum, which verifies every read."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.columns: dict[str, Column] = {}
        self._saved_settings = ""
        self.revision: str | None = None
        """The checksum of the head that was last read or written. It identifies the whole file's state."""

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    @property
    def is_dirty(self) -> bool:
        """Whether it differs from `revision`."""
        columns = self.columns.values()
        return json.dumps(self.settings) != self._saved_settings or any(column.is_dirty for column in columns)

    @contextmanager
    def limit_caches(self) -> Iterator[None]:
        """Inside the block, a partial read of a column extends its cache only up to LIMITED_CACHE_BYTES."""
        columns = list(self.columns.values())
        try:
            for column in columns:
                column.max_cache_bytes = LIMITED_CACHE_BYTES
            yield
        finally:
            for column in columns:
                column.max_cache_bytes = CACHE_BYTES

    def declare_column(self, name: str, dtype: str, *shape: int) -> None:
        """Add a column with this dtype and row shape, unless it exists."""
        column = self.columns.get(name)
        if column is None or (column.dtype, column.shape) != (dtype, shape):
            self.columns[name] = Column(name, dtype, shape)

    def reload_from_file(self, file: BlockFile) -> bool:
        """Load the file's current state, inside a transaction. Return whether it had changed."""
        revision, head = file.read_head(known_revision=self.revision)
        if head is None:
            return False
        for name, column in head["columns"].items():
            self.declare_column(name, column["dtype"], *column["shape"])
            self[name].reload_from_file(file, column["rows"], column["checksum"])
        self.settings, self.revision = head["settings"], revision
        self._saved_settings = json.dumps(self.settings)
        return True

    def flush_columns(self, file: BlockFile, everything: bool = False) -> None:
        """Write the blocks that changed since `revision`, or all blocks, inside a transaction."""
        if everything:
            file.clear_blocks()
        columns = {}
        for name, column in self.columns.items():
            checksum = column.flush_blocks(file, everything)
            columns[name] = {"dtype": column.dtype, "shape": column.shape, "rows": len(column), "checksum": checksum}
        self.revision = file.write_head({"settings": self.settings, "columns": columns})
        self._saved_settings = json.dumps(self.settings)

    def detach_file(self) -> None:
        """Load every column, and stop using the file."""
        for column in self.columns.values():
            column.detach_file()
