"""Galleries of formats 1 and 2, which were one container like a model's."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid.serialization.container import pack_container, read_container
from cmae_reid.stores.entries import DIGEST_LENGTH, Entry, compute_directory_tag, compute_fallback_digest
from cmae_reid.stores.store import create_settings


@dataclass(frozen=True)
class LegacyGallery:
    """Read the gallery without its faiss index, which cannot be validated and is rebuilt."""

    settings: dict[str, Any]
    revision: str
    entries: list[Entry]
    codes: np.ndarray
    model: bytes


def _convert_entry(key: str, pid: str | None, camid: str | None, stamp: str | None, added: float) -> Entry:
    """The stamp was "SIZE:DATE:LABELS" for an image, and "DIGEST:LABELS" for a row of features."""
    fields = stamp.split(":") if stamp else []
    if fields and len(fields[0]) == DIGEST_LENGTH:
        return Entry(key, pid, camid, added=added, digest=fields[0])
    entry = Entry(key, pid, camid, added=added, stamp=":".join(fields[:2]) or None)
    return entry._replace(digest=compute_fallback_digest(entry)) if entry.stamp else entry


def _infer_indexed_directories(entries: list[Entry]) -> dict[str, None]:
    """Infer each indexed directory as the parent of a directory that is named after the entry's pid."""
    parents = {entry.key.rpartition(f"{os.sep}{entry.pid}{os.sep}")[0] for entry in entries if entry.stamp}
    return dict.fromkeys(map(compute_directory_tag, parents - {""}))


def read_legacy_gallery(path: Path) -> LegacyGallery:
    file = read_container(path)
    changed = path.stat().st_mtime
    model = {name: part for name, part in file.parts.items() if name != "gallery"}
    with file.read_part("gallery") as state:
        codes, columns = state["vectors"]["rows"], json.loads(state["columns"].tobytes())
        rows = zip(columns["keys"], columns["pids"], columns["camids"], columns["stamps"], strict=True)
        entries = [_convert_entry(key, pid, camid, stamp, changed) for key, pid, camid, stamp in rows]
        settings = create_settings(codes.shape[1]) | {
            "model_id": state["model_id"],
            "has_model": bool(model),
            "recall": state["vectors"]["recall"],
            "folders": _infer_indexed_directories(entries),
            "format": file.version,
            "created": None,
            "changed": changed,
        }
        return LegacyGallery(
            settings, state["revision"], entries, codes, b"".join(pack_container(model)) if model else b""
        )
