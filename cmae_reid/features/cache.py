"""A cache of feature vectors, in memory and on disk, keyed on pixels and settings."""

import hashlib
import io
import logging
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from diskcache import Cache

from cmae_reid.features.base import Descriptor
from cmae_reid.serialization.atomic_write import create_private_directories

log = logging.getLogger(__name__)

DEFAULT_DISK_BYTES = 2 << 30
MEMORY_BYTES = 512 << 20
CHECKSUM_BYTES = 8
TEMPORARY_TAG = "temporary"


@cache
def _hash_source_code() -> bytes:
    """Return a part of every key, so that any change to how features are computed invalidates the old entries."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("features/*.py"), *package.glob("backbones/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


class FeatureCache:
    """Keeps the latest feature vectors in memory, and optionally on disk with a checksum each.

    Args:
        directory: The disk cache, which is made accessible to its owner only. None disables it.
        max_bytes: The size limit of the disk cache.
        is_temporary: Whether `close` deletes what this object wrote to disk. Set it for a user's own images.
    """

    def __init__(
        self, directory: Path | None = None, max_bytes: int = DEFAULT_DISK_BYTES, is_temporary: bool = False
    ) -> None:
        self._memory: dict[bytes, bytes] = {}
        self._memory_bytes = 0
        self._lock = threading.Lock()
        self._directory, self._tag = directory, TEMPORARY_TAG if is_temporary else None
        self._disk: Cache | None = None
        if directory and max_bytes:
            with self._handle_disk_errors():
                create_private_directories(directory)
                directory.chmod(0o700)
                self._disk = Cache(directory, size_limit=max_bytes)

    def close(self) -> None:
        """Delete all temporary entries, including those of a process that was killed."""
        with self._handle_disk_errors():
            if (disk := self._disk) is not None:
                disk.evict(TEMPORARY_TAG)
                disk.close()

    def extract_descriptor(self, descriptor: Descriptor, settings: str, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return the descriptor's (images, width) features, computing only those that are not cached."""

        def compute_rows(indices: list[int]) -> np.ndarray:
            return descriptor([images[index] for index in indices])

        return self.get_or_compute(images, [settings] * len(images), sum(descriptor.blocks), compute_rows)

    def get_or_compute(
        self,
        images: Sequence[np.ndarray],
        settings: Sequence[str],
        width: int,
        compute_rows: Callable[[list[int]], np.ndarray],
    ) -> np.ndarray:
        """Return (images, width) features. Each image has its own `settings`; `compute_rows` takes their indices."""
        keys = [_compute_key(image, setting) for image, setting in zip(images, settings, strict=True)]
        features = np.empty((len(images), width), np.float32)
        missing_indices = []
        for index, key in enumerate(keys):
            if len(data := self._read_entry(key)) == features[index].nbytes:
                features[index] = np.frombuffer(data, np.float32)
            else:
                missing_indices.append(index)
        if missing_indices:
            features[missing_indices] = compute_rows(missing_indices)
        for index in missing_indices:
            self._write_entry(keys[index], features[index].tobytes())
        return features

    def store_features(self, images: Sequence[np.ndarray], settings: str, features: np.ndarray) -> None:
        """Keep (images, width) float32 `features` in memory, where `get_or_compute` finds them under `settings`."""
        for image, row in zip(images, features, strict=True):
            self._store_in_memory(_compute_key(image, settings), row.tobytes())

    @contextmanager
    def _handle_disk_errors(self) -> Iterator[None]:
        """Suppress the errors of a full, read-only or corrupt disk cache, so that features are recomputed."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            log.warning(f"The feature cache {self._directory} is unusable ({error}). Continuing without it.")
            self._disk = None
            if self._directory:
                shutil.rmtree(self._directory, ignore_errors=True)

    def _read_entry(self, key: bytes) -> bytes:
        if data := self._memory.get(key):
            return data
        with self._handle_disk_errors():
            disk = self._disk
            stored = b"" if disk is None else disk.get(key, b"")
            checksum, data = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_64_digest(key + data):
                self._store_in_memory(key, data)
                return data
        return b""

    def _write_entry(self, key: bytes, data: bytes) -> None:
        self._store_in_memory(key, data)
        with self._handle_disk_errors():
            if (disk := self._disk) is not None:
                disk.set(key, io.BytesIO(xxhash.xxh3_64_digest(key + data) + data), read=True, tag=self._tag)

    def _store_in_memory(self, key: bytes, data: bytes) -> None:
        with self._lock:
            self._memory_bytes += len(data) - len(self._memory.get(key, b""))
            self._memory[key] = data
            while self._memory_bytes > MEMORY_BYTES:
                self._memory_bytes -= len(self._memory.pop(next(iter(self._memory))))


def _compute_key(image: np.ndarray, settings: str) -> bytes:
    return hashlib.sha256(_hash_source_code() + f"{settings}{image.shape}".encode() + image.tobytes()).digest()
