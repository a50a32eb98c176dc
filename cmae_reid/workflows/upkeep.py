"""Looking after a gallery: erasing entries and people, dropping those whose files are gone, and tuning its search."""

from collections.abc import Iterable

from cmae_reid.data.times import Time, to_timestamp
from cmae_reid.gallery.gallery import Gallery
from cmae_reid.gallery.maintenance import calibrate_if_needed, erase_matching, prune_missing_entries
from cmae_reid.serialization.atomic_write import StrPath


def remove(
    path: StrPath,
    keys: Iterable[str] = (),
    people: Iterable[str] = (),
    *,
    folders: Iterable[StrPath] = (),
    before: Time | None = None,
) -> int:
    """Erase entries, and return their number. They stay out of a later `index`, as do new images of `people`.

    If a key, person or directory is unknown, nothing is erased.

    Args:
        keys: A key may be a relative path to the image.
        folders: Everything below these.
        before: Everything taken before this time. An entry without a time counts from when it was added.
    """
    moment, people = to_timestamp(before), [people] if isinstance(people, str) else list(map(str, people))
    with Gallery.open(path) as gallery:
        removed = erase_matching(gallery, keys, people, folders, moment)
        calibrate_if_needed(gallery)
    return removed


def prune(path: StrPath) -> int:
    """Drop the entries whose images are gone, and return their number. `index` adds them again if they come back."""
    with Gallery.open(path) as gallery:
        dropped = prune_missing_entries(gallery)
        calibrate_if_needed(gallery)
    return dropped
