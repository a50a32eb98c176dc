"""The storage interface that `Gallery` uses."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cmae_reid.errors import StorageError
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.serialization.container import FORMAT_VERSION, SavedFile, read_part_names, unpack_container
from cmae_reid.serialization.schema import SearchParametersState
from cmae_reid.stores.block_file import is_database
from cmae_reid.stores.entries import Entry, SearchFilter, compute_erasure_tag

Field = Literal["key", "pid", "digest"]


@dataclass(frozen=True)
class SearchParameters:
    """The parameters of an approximate search, and the recall that was measured with them at a gallery size.

    Attributes:
        lists: The inverted lists that are scanned. 0 means that none reached the recall, so search is exact.
        shortlist: The candidates that are rescored exactly.
        deeper: The lists and shortlist for twice as many neighbours, four times as many, and so on.
    """

    lists: int
    shortlist: int
    recall: float
    entries: int
    deeper: list[list[int]] = field(default_factory=list, repr=False)

    def to_state(self) -> SearchParametersState:
        return {
            "lists": self.lists,
            "shortlist": self.shortlist,
            "recall": self.recall,
            "entries": self.entries,
            "deeper": self.deeper,
        }

    @classmethod
    def from_state(cls, state: SearchParametersState) -> SearchParameters:
        return cls(state["lists"], state["shortlist"], state["recall"], state["entries"], state["deeper"])

    def is_valid_for(self, entries: int) -> bool:
        """Whether the size is still within a quarter of the one that it was measured at."""
        return 1 / 1.25 <= entries / self.entries <= 1.25


def create_settings(dim: int) -> dict[str, Any]:
    """The settings of an empty gallery."""
    return {
        "dim": dim,
        "created": time.time(),
        "model_id": None,
        "has_model": False,
        "model_is_anonymous": False,  # Whether it is known to hold no person's code.
        "recall": None,
        "effort": None,
        "folders": {},  # The layout of each directory that was indexed, under the directory's tag.
        "source_roots": [],  # The tags of directories whose absence suggests an unmounted disk.
    }


@cache
def _read_package_version() -> str:
    from importlib.metadata import version

    return version("cmae-reid")


def get_change_metadata() -> dict[str, Any]:
    """Return the settings that record the time of the last write and the writer's version."""
    return {"format": FORMAT_VERSION, "changed": time.time(), "version": _read_package_version()}


class Store(ABC):
    """Entries with their codes, a model and tombstones.

    Every method but `close` is called inside one of the `lock_for_` contexts, with arguments that `Gallery` validated.
    """

    name: str
    """The file or address, for messages."""

    @abstractmethod
    def lock_for_reading(self) -> AbstractContextManager[None]:
        """Return a context that sees other writers' commits. It is re-entrant, and excludes other threads."""

    def lock_for_searching(self) -> AbstractContextManager[None]:
        """As `lock_for_reading`, but a remote store may reuse recently cached settings."""
        return self.lock_for_reading()

    def limit_caches(self) -> AbstractContextManager[None]:
        """Return a context for reads that will not be repeated, which should not fill the store's caches."""
        return nullcontext()

    @property
    @abstractmethod
    def revision(self) -> object:
        """A value that differs after every change of the entries."""

    @abstractmethod
    def lock_for_writing(self) -> AbstractContextManager[None]:
        """As `lock_for_reading`, for a write transaction."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON values, initially `create_settings`. Changes inside `lock_for_writing` are committed."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def iterate_entries(self) -> Iterator[Entry]:
        """Yield all entries, in no defined order."""

    @abstractmethod
    def find_entries(self, field: Field, values: Sequence[str]) -> list[Entry]:
        """The entries that have one of these values."""

    def find_by_erasure_tags(self, tags: Collection[int]) -> list[Entry]:
        """Return the entries whose `compute_erasure_tag` is one of `tags`. By default that reads every entry."""
        return [entry for entry in self.iterate_entries() if compute_erasure_tag(entry) in tags]

    @abstractmethod
    def sample_entries(self, count: int) -> tuple[list[Entry], np.ndarray]:
        """Return up to `count` entries and their codes, chosen by a hash of the key so that the sample is stable."""

    @abstractmethod
    def read_codes(self, keys: Sequence[str]) -> np.ndarray:
        """The codes of entries that exist, of shape (keys, dim)."""

    @abstractmethod
    def put_entries(self, entries: Sequence[Entry], codes: np.ndarray) -> None:
        """Insert the entries, replacing any with the same keys."""

    @abstractmethod
    def delete_entries(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def has_entries(self, search_filter: SearchFilter) -> bool: ...

    @abstractmethod
    def find_first_entry(self, search_filter: SearchFilter) -> Entry | None:
        """Return any one entry that passes the filter."""

    @abstractmethod
    def count_untimed(self) -> int:
        """Return the number of entries that have no time."""

    @abstractmethod
    def search_entries(
        self, probes: np.ndarray, k: int, by_person: bool, search_filter: SearchFilter
    ) -> tuple[list[Entry], np.ndarray]:
        """Return the nearest entries in row-major order, and their distances, of shape (probes, at most k)."""

    @abstractmethod
    def set_recall(self, recall: float | None) -> None: ...

    @abstractmethod
    def calibrate_recall(self, probes: np.ndarray) -> None:
        """Tune the search parameters on (n, dim) probe codes."""

    @property
    def effort(self) -> SearchParameters | None:
        """The calibrated search parameters, or None if they are stale."""
        stored = self.settings["effort"]
        effort = SearchParameters.from_state(stored) if stored else None
        return effort if effort and effort.is_valid_for(len(self)) else None

    @abstractmethod
    def read_model(self) -> np.ndarray:
        """The bytes that `write_model` was given, or none."""

    def read_model_file(self) -> SavedFile:
        """Return the model inside, parsed as a model file is."""
        with self.lock_for_reading():
            if not self.settings["has_model"]:
                raise StorageError(
                    f"{self.name} holds no model, as it was made from plain arrays. "
                    "Call `gallery.attach(matcher)` before saving it."
                )
            return unpack_container(self.read_model(), self.name)

    @abstractmethod
    def write_model(self, packed: bytes) -> None: ...

    @abstractmethod
    def find_tombstones(self, among: np.ndarray | None = None) -> np.ndarray:
        """Return all tombstones, or those among the given tags."""

    @abstractmethod
    def add_tombstones(self, tags: np.ndarray) -> None:
        """Record (n,) tags of removed entries, which `index` will then exclude."""

    @abstractmethod
    def remove_tombstones(self, tags: np.ndarray) -> None:
        """Delete the tombstones with these (n,) tags."""

    def purge_deleted(self) -> None:  # noqa: B027
        """Remove from storage the entries that `delete_entries` has only marked as deleted."""

    def verify_checksums(self) -> None:  # noqa: B027
        """Read everything that has a checksum, and raise if it is damaged."""


MILVUS = "milvus://"
SITE_GALLERY_NAME = "people.gallery"


def is_milvus(location: StrPath) -> bool:
    """Return whether this is a Milvus address. One slash suffices, because `Path` collapses the two."""
    return str(location).startswith(MILVUS[:-1])


def find_gallery_file(path: StrPath) -> Path:
    """Return `path`, or the gallery inside it if it is an output directory of `link`."""
    site_path = Path(path, SITE_GALLERY_NAME)
    return site_path if os.path.isfile(site_path) else Path(path)  # noqa: PTH113  (It never raises.)


def detect_file_kind(path: StrPath) -> str | None:
    """Return "gallery", "model", or None for any other file and for a missing one."""
    if is_milvus(path) or is_database(find_gallery_file(path)):
        return "gallery"
    try:
        names = read_part_names(Path(path))
    except StorageError:
        return None
    return next((kind for kind in ("gallery", "model") if kind in names), None)
