"""A disk cache of checkpoints that were converted to graphs. A hit saves the conversion and the import of torch."""

import hashlib
import logging
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cmae_reid.errors import InputError, StorageError
from cmae_reid.paths import get_cache_directory
from cmae_reid.serialization.atomic_write import write_file
from cmae_reid.serialization.container import pack_container, read_container

log = logging.getLogger(__name__)

MAX_ENTRY_COUNT = 4
CONVERTING_PACKAGES = "torch", "openvino"


def get_entry_path(checkpoint_path: Path, options: object) -> Path:
    """Return the entry for this file's contents, the `options` of its conversion and the code that converts it."""
    digest = hashlib.sha256(repr([options, *map(version, CONVERTING_PACKAGES)]).encode())
    for path in [checkpoint_path, *sorted(Path(__file__).parent.glob("*.py"))]:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return get_cache_directory() / "graphs" / f"{digest.hexdigest()}.safetensors"


def read_entry(path: Path) -> dict[str, Any] | None:
    """Return what `write_entry` stored, or None if the entry is missing or corrupt."""
    try:
        return read_container(path).parts["conversion"]
    except StorageError:
        return None


def write_entry(path: Path, conversion: Mapping[str, Any]) -> None:
    """Store `conversion`, and delete all but the newest MAX_ENTRY_COUNT files. A failure only loses the entry."""
    try:
        write_file(path, *pack_container({"conversion": conversion}))
        for old_path in sorted(path.parent.iterdir(), key=lambda entry: entry.stat().st_mtime_ns)[:-MAX_ENTRY_COUNT]:
            old_path.unlink()
    except (StorageError, OSError) as error:
        log.debug(f"The converted backbone was not cached: {error}")
