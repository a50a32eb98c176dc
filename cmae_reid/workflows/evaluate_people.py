"""`evaluate --people`: the result of `link`, scored against labels on all or some of its tracks."""

import logging
from pathlib import Path

import numpy as np

from cmae_reid.data.feedback import TrackName, normalise_track_name
from cmae_reid.data.labels import check_spellings, parse_label
from cmae_reid.data.tables import Table
from cmae_reid.errors import InputError
from cmae_reid.linking.metrics import LinkScores, score_links
from cmae_reid.serialization.atomic_write import StrPath

log = logging.getLogger(__name__)


def evaluate_people(people: StrPath, truth: StrPath) -> LinkScores:
    """Score the tracks that both files name.

    Args:
        people: A people.csv, or its directory.
        truth: A CSV file with the columns camid, track and pid, such as a manifest. A blank pid is no label.
    """
    people_path = Path(people, "people.csv") if Path(people).is_dir() else Path(people)
    found, labelled = _read_labels(people_path, "person"), _read_labels(Path(truth), "pid")
    names = [name for name in labelled if name in found]
    if not names:
        raise InputError(f"No track that has a pid in {truth} is in {people_path}. Check the columns camid and track.")
    if missing := [name for name in labelled if name not in found]:
        log.warning(
            f"{len(missing):,} labelled track(s) are not in {people_path} and were not scored, such as track "
            f"{missing[0][1]} of camera {missing[0][0]}."
        )
    return score_links(np.array([found[name] for name in names]), np.array([labelled[name] for name in names]))


def _read_labels(path: Path, column: str) -> dict[TrackName, str]:
    """Return the value of `column` under each track's normalised name."""
    if not path.is_file():
        raise InputError(f"Cannot read {path}: it is not a file. Check the path.")
    labels: dict[TrackName, str] = {}
    for row in Table.read(path, ("camid", "track", column)).filled_rows:
        name, label = normalise_track_name((row.values["camid"], row.values["track"])), parse_label(row.values[column])
        if label is not None and labels.setdefault(name, label) != label:
            raise InputError(
                f"{path}, line {row.line}: track {name[1]} of camera {name[0]} has the {column} {label!r}, and "
                f"{labels[name]!r} above. Give each track one."
            )
    check_spellings(labels.values(), "person")
    return labels
