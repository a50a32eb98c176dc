"""Column names and value checks for the labels in manifests and feature files."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from cmae_reid.data.samples import Sample
from cmae_reid.errors import InputError

# Names as `normalise_column_name` returns them. If a file has several for one label, the key takes precedence.
LABEL_NAMES = {
    "pid": ("pid", "pids", "person", "persons", "people", "personid", "personids"),
    "camid": ("camid", "camids", "cam", "cams", "camera", "cameras", "cameraid", "cameraids"),
    "track": ("track", "tracks", "trackid", "trackids", "tracklet", "tracklets"),
    "time": ("time", "times"),
}
# These are used only if none of the names above is present, in this order of preference.
FALLBACK_NAMES = {
    "path": ("filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "pid": ("identity", "personname", "fullname", "name", "subject", "subjectid", "label"),
    "camid": ("cameraname", "channel"),
    "track": ("trackerid", "trackletid", "tid"),
    "time": ("timestamp", "timestamps", "datetime", "capturetime", "capturedat", "takenat", "datetaken"),
}
MISSING_VALUES = {"", "-", "-1", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "unknown"}
_NUMBERED_CAMERA = re.compile(r"(?:c|cam|camera)?[ _-]?0*(\d+)")
_NAMES_LIKE_MISSING = {"Na", "Nan", "Nat"}


def normalise_column_name(name: str) -> str:
    """Return `name` in lower case without spaces or punctuation: "Cam ID" becomes "camid"."""
    return "".join(filter(str.isalnum, name.lower()))


def find_columns(provided: Sequence[str], requested: dict[str, tuple[str, ...]], source: object) -> dict[str, int]:
    """Return the index in `provided` of each `requested` label that is present. `source` is for error messages."""
    names = [normalise_column_name(name) for name in provided]
    indices = {}
    for label, synonyms in requested.items():
        accepted = (label,) if label in names else synonyms
        found = [index for index, name in enumerate(names) if name in accepted]
        if len(found) > 1:
            both = " and ".join(provided[index].strip() for index in found[:2])
            raise InputError(f"{source} has two columns named {label}, or the like: {both}. Remove one.")
        found += [names.index(name) for name in FALLBACK_NAMES.get(label, ()) if name in names]
        if found:
            indices[label] = found[0]
    return indices


def parse_label(text: str) -> str | None:
    """Return the label in `text`, or None for a missing value. "7.0", from a column of floats, becomes "7"."""
    text = unicodedata.normalize("NFC", text.strip())
    whole, _, fraction = text.replace(",", ".").partition(".")
    if whole.removeprefix("-").isdecimal() and fraction == "0":
        text = whole
    return None if text.lower() in MISSING_VALUES and text not in _NAMES_LIKE_MISSING else text


def fold_label(label: str) -> str:
    """Return the label without its letter case, Unicode form and extra spaces."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def canonicalise_label(label: str) -> str:
    """Return `fold_label` without leading zeros."""
    return fold_label(label).lstrip("0")


def check_spellings(labels: Iterable[str | None], kind: str) -> None:
    """Raise if two `labels`, such as Ann and ann or 007 and 7, may be spellings of the same `kind` of entity."""
    spellings: dict[str, str] = {}
    for label in filter(None, dict.fromkeys(labels)):
        other = spellings.setdefault(canonicalise_label(label), label)
        if other != label:
            raise InputError(f"Are {other!r} and {label!r} one {kind}? Spell them alike if so, or else rename one.")


def check_tracks(samples: Iterable[Sample], source: object) -> None:
    """Raise if a track has two pids, which means that its name was reused, as in a second video."""
    people: dict[tuple[str | None, str], str] = {}
    for sample in samples:
        if sample.track is None or sample.pid is None:
            continue
        first = people.setdefault((sample.camid, sample.track), sample.pid)
        if first != sample.pid:
            raise InputError(
                f"In {source}, the track {sample.track!r} shows both {first!r} and {sample.pid!r}. "
                "Give each track of a camera its own name, or add the cameras."
            )


@lru_cache(1024)
def normalise_camera_name(camid: str) -> str:
    """Return the canonical form of `camid`: 2, 002, c2 and Cam_02 all become "2"."""
    folded = camid.strip().casefold()
    numbered = _NUMBERED_CAMERA.fullmatch(folded)
    return numbered[1] if numbered else folded
