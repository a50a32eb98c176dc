"""Gallery maintenance: erasure, expiry, pruning and calibrating the approximate index."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmae_reid.data.feature_files import is_row_key
from cmae_reid.data.times import MIN_ABSOLUTE_TIMESTAMP
from cmae_reid.errors import InputError, escape_control_characters, format_option
from cmae_reid.gallery.gallery import Gallery
from cmae_reid.gallery.kept_images import has_kept_image
from cmae_reid.model.matcher import Matcher
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.stores.approximate_index import MIN_ENTRIES
from cmae_reid.stores.entries import Entry, compute_directory_tag

MIN_SUSPICIOUS_COUNT = 10
MAX_SUMMARY_LINES = 20


def is_file_missing(entry: Entry) -> bool:
    """Return whether the entry was indexed from a file that no longer exists. An unreadable file still exists."""
    if has_kept_image(entry) or (entry.stamp is None and not is_row_key(entry.key)):
        return False
    try:
        Path(entry.key if entry.stamp else entry.key.rpartition("#")[0]).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _list_path_variants(path: StrPath) -> list[str]:
    """Return the keys that `path` may have, with none, some or all of its symlinks resolved."""
    provided = Path(path)
    forms = os.path.abspath(provided), provided.parent.resolve() / provided.name, provided.resolve()  # noqa: PTH100
    return [os.fspath(path), *map(str, forms)]


def _find_entries_under(gallery: Gallery, directory: StrPath) -> list[Entry]:
    """Return the entries of a directory's images, or of a feature file's rows that have default keys."""
    starts = tuple(form.rstrip(os.sep) + end for form in _list_path_variants(directory) for end in (os.sep, "#"))
    with gallery.store.lock_for_reading():
        found = [entry for entry in gallery.store.iterate_entries() if entry.key.startswith(starts)]
    directories = starts[::2]
    return [entry for entry in found if entry.key.startswith(directories) or is_row_key(entry.key)]


def _find_expired(gallery: Gallery, cutoff: float) -> list[Entry]:
    """Return the entries from before `cutoff`. `added` is used where `time` is None or an offset in a video."""
    expired = []
    with gallery.store.lock_for_reading():
        for entry in gallery.store.iterate_entries():
            is_offset = entry.time is not None and 0 <= entry.time < MIN_ABSOLUTE_TIMESTAMP <= cutoff
            timestamp = entry.added if entry.time is None or is_offset else entry.time
            if timestamp is not None and timestamp < cutoff:
                expired.append(entry)
    return expired


def _resolve_key(gallery: Gallery, text: str) -> str:
    """Return the key that `text` names: itself, a relative path to the image, or the key as a command printed it."""
    spellings = _list_path_variants(text)
    known = {entry.key for entry in gallery.store.find_entries("key", spellings)}
    if known:
        return min(known, key=spellings.index)
    for entry in gallery.store.iterate_entries() if "\\" in text else ():
        printed = escape_control_characters(entry.key)
        if text in (printed, printed.encode("ascii", "backslashreplace").decode()):
            return entry.key
    return text


def calibrate_if_needed(gallery: Gallery, recall: float | None = None, matcher: Matcher | None = None) -> None:
    """Set the recall if one is given, and renew the search parameters and the threshold if they are stale."""
    if recall is not None:
        gallery.recall = recall
    if gallery.recall and gallery.effort is None and gallery.has_model and len(gallery) >= MIN_ENTRIES:
        sample = (matcher or gallery.read_matcher("cpu")).probe_codes
        if len(sample):
            gallery.calibrate(sample)
    gallery.save_threshold_calibration()


def _check_sources_are_present(gallery: Gallery, images: list[Entry], missing_keys: set[str]) -> None:
    """Refuse to prune if a source directory, or one that holds most of the gallery, has none of its images left."""
    missing_counts: Counter[Path] = Counter()
    present_directories: set[Path] = set()
    by_directory = Counter((entry.key.rpartition(os.sep)[0], entry.key in missing_keys) for entry in images)
    for (name, is_missing), count in by_directory.items():
        ancestors = [Path(name), *Path(name).parents]
        if is_missing:
            missing_counts.update(dict.fromkeys(ancestors, count))
        else:
            present_directories.update(ancestors)
    with gallery.store.lock_for_reading():
        roots = {*gallery.store.settings.get("source_roots", ()), *gallery.store.settings["folders"]}
    for directory, count in missing_counts.items():
        is_majority = count == len(images) or count > max(len(images) / 2, MIN_SUSPICIOUS_COUNT)
        if directory not in present_directories and (is_majority or compute_directory_tag(directory) in roots):
            raise InputError(
                f"None of the gallery's {count:,} images under {directory} is there, as if a disk were not mounted. "
                "Nothing was pruned. If they have moved, index their new directory. If they are deleted, use "
                f"{format_option('folders', flag='--remove-folder')}."
            )


def prune_missing_entries(gallery: Gallery, directory: Path | None = None) -> int:
    """Drop the entries whose images are gone, below a directory or anywhere, and return their number."""
    entries = _find_entries_under(gallery, directory) if directory else gallery.entries()
    images = [entry for entry in entries if entry.stamp and not has_kept_image(entry)]
    missing_keys = [entry.key for entry in images if is_file_missing(entry)]
    if missing_keys:
        _check_sources_are_present(gallery, images, set(missing_keys))
        gallery.delete_entries(missing_keys)
    return len(missing_keys)


@dataclass(frozen=True)
class ErasurePlan:
    """The entries that an erasure takes: those `selected` by key, person or directory, and those `expired`."""

    selected: list[Entry]
    expired: list[Entry]

    @property
    def entries(self) -> list[Entry]:
        return list(dict.fromkeys(self.selected + self.expired))


def plan_erasure(
    gallery: Gallery, keys: list[str], people: list[str], directories: Iterable[StrPath], cutoff_time: float | None
) -> ErasurePlan:
    """Return the entries that match any argument. Nothing is changed."""
    with gallery.lock_for_reading():
        selected = gallery.match_entries([_resolve_key(gallery, key) for key in keys], people)
        for directory in directories:
            if not (str(directory) and (below := _find_entries_under(gallery, directory))):
                raise InputError(f"The gallery has no entry from '{directory}'. Nothing was removed.")
            selected += below
        return ErasurePlan(selected, [] if cutoff_time is None else _find_expired(gallery, cutoff_time))


def describe_erasure(entries: Sequence[Entry]) -> list[str]:
    """Return one line for each name among `entries`, with its entry count, cameras and kept images."""
    entries_by_pid: dict[str | None, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.pid or ""):
        entries_by_pid.setdefault(entry.pid, []).append(entry)
    lines = []
    for pid, group in list(entries_by_pid.items())[:MAX_SUMMARY_LINES]:
        parts = [f"{len(group):,} {'entry' if len(group) == 1 else 'entries'}"]
        if cameras := sorted({entry.camid for entry in group if entry.camid is not None}):
            parts.append(f"camera {', '.join(cameras)}")
        if image_count := sum(map(has_kept_image, group)):
            parts.append(f"{image_count:,} kept image(s)")
        lines.append(f"{'Unlabelled' if pid is None else pid}: {'; '.join(parts)}")
    if len(entries_by_pid) > MAX_SUMMARY_LINES:
        lines.append(f"And the entries of {len(entries_by_pid) - MAX_SUMMARY_LINES:,} more people")
    return lines
