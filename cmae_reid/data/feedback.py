"""The feedback file: pairs of tracks that a reviewer marked as the same person or as different people."""

import csv
import io
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from cmae_reid.arrays import UNLABELLED, find_components
from cmae_reid.data.labels import normalise_camera_name, parse_label
from cmae_reid.data.tables import escape_formula, read_named_rows
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError
from cmae_reid.serialization.atomic_write import StrPath

COLUMNS = ("camid_a", "track_a", "camid_b", "track_b", "same")
_VERDICTS = dict.fromkeys(("1", "true", "yes", "y", "same"), True)
_VERDICTS |= dict.fromkeys(("0", "false", "no", "n", "different"), False)

TrackName = tuple[str, str]
"""A camera and a track."""


@dataclass(frozen=True)
class MarkedPair:
    """One row of a feedback file, with its line number."""

    first: TrackName
    second: TrackName
    is_same: bool
    line: int = 0


@dataclass(frozen=True)
class Constraints:
    """(pairs, 2) indices of tracks that show the `same` person, and of tracks that show `different` people."""

    same: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    different: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    def compute_groups(self, tracks: Tracks) -> np.ndarray:
        """Return (tracks,) group indices, in which labels and the `same` pairs join tracks."""
        return find_components(len(tracks), np.concatenate([self.same, tracks.list_label_pairs()]))


@dataclass(frozen=True)
class Feedback:
    """The rows of the file `path`."""

    pairs: Sequence[MarkedPair] = ()
    path: StrPath = "The feedback"

    @classmethod
    def read(cls, path: StrPath | None) -> Feedback:
        """None gives no pairs. A row whose column `same` is blank has not been reviewed, and is skipped."""
        if path is None:
            return cls()
        pairs = []
        for line, row in read_named_rows(Path(path), COLUMNS):
            if (is_same := _VERDICTS.get((parse_label(row["same"]) or "").lower())) is not None:
                names = (row["camid_a"], row["track_a"]), (row["camid_b"], row["track_b"])
                pairs.append(MarkedPair(*names, is_same, line))
            elif row["same"]:
                raise InputError(f"{path}, line {line}: same is {row['same']!r}. Expected 1 or 0, or yes or no.")
        return cls(pairs, path)

    def to_csv(self) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(COLUMNS)
        for pair in self.pairs:
            writer.writerow([*map(escape_formula, (*pair.first, *pair.second)), int(pair.is_same)])
        return text.getvalue().encode("utf-8-sig", "replace")

    def resolve_pairs(self, tracks: Tracks) -> Constraints:
        """Return the pairs as indices into `tracks`.

        Raises:
            InputError: If a row names an unknown track, or contradicts other rows, the labels or the times.
        """
        return _resolve_pairs(self.pairs, tracks, self.path) if self.pairs else Constraints()


def normalise_track_name(name: TrackName) -> TrackName:
    """Return one spelling of a track's name, whether or not a spreadsheet has dropped its zeros or added `.0`."""
    camid, track = (parse_label(part) or part for part in name)
    return normalise_camera_name(camid), str(int(track)) if track.isdecimal() else track


def _resolve_pairs(pairs: Sequence[MarkedPair], tracks: Tracks, source: object) -> Constraints:
    indices = {normalise_track_name(name): index for index, name in enumerate(tracks.names)}
    exact_indices = {name: index for index, name in enumerate(tracks.names)}
    resolved = np.empty((len(pairs), 2), np.int64)
    for row, pair in enumerate(pairs):
        for column, name in enumerate((pair.first, pair.second)):
            if (index := exact_indices.get(name, indices.get(normalise_track_name(name)))) is None:
                raise InputError(
                    f"{source}, line {pair.line}: the site has no track {name[1]!r} on camera {name[0]!r}. "
                    "Correct or remove the row."
                )
            resolved[row, column] = index
    is_same = np.array([pair.is_same for pair in pairs], bool)
    constraints = Constraints(resolved[is_same], resolved[~is_same])

    lines = np.array([pair.line for pair in pairs], np.int64)
    for first, second, reason, own_lines in _find_contradictions(constraints, lines[~is_same], tracks):
        chain = _find_chain(constraints, lines[is_same], tracks, first, second)
        if all_lines := sorted({*chain, *own_lines}):
            (camid_a, track_a), (camid_b, track_b) = tracks.names[first], tracks.names[second]
            raise InputError(
                f"{source} has a contradiction in line(s) {', '.join(map(str, all_lines))}: track {track_a} of camera "
                f"{camid_a} and track {track_b} of camera {camid_b} would be one person, but {reason}."
            )
    return constraints


def _find_contradictions(
    constraints: Constraints, different_lines: np.ndarray, tracks: Tracks
) -> Iterator[tuple[int, int, str, list[int]]]:
    """Yield two tracks of one group that cannot be one person, the reason, and any line that says so."""
    groups = constraints.compute_groups(tracks)
    for (first, second), line in zip(constraints.different, different_lines.tolist(), strict=True):
        if groups[first] == groups[second]:
            yield first, second, f"line {line} marks them as different", [line]

    joined = np.flatnonzero(np.isin(groups, groups[constraints.same]))
    labelled = joined[tracks.labels[joined] != UNLABELLED]
    for first, second in pairwise(labelled[np.argsort(groups[labelled])]):
        if groups[first] == groups[second] and tracks.labels[first] != tracks.labels[second]:
            yield first, second, "the source labels them as different people", []

    in_time_order = joined[np.lexsort((tracks.start_times[joined], tracks.cameras[joined], groups[joined]))]
    for first, second in pairwise(in_time_order):
        if groups[first] == groups[second] and tracks.are_simultaneous(first, second):
            yield first, second, "they overlap in time on that camera", []


def _find_chain(constraints: Constraints, same_lines: np.ndarray, tracks: Tracks, start: int, end: int) -> list[int]:
    """Return the lines of the shortest chain of `same` pairs from `start` to `end`. Labels join without a line."""
    neighbours: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
    edges: list[tuple[list[int], list[int]]] = [(pair, []) for pair in tracks.list_label_pairs().tolist()]
    edges += [(pair, [line]) for pair, line in zip(constraints.same.tolist(), same_lines.tolist(), strict=True)]
    for (first, second), lines in edges:
        neighbours[first].append((second, lines))
        neighbours[second].append((first, lines))
    chains: dict[int, list[int]] = {start: []}
    queue = deque([start])
    while end not in chains:
        track = queue.popleft()
        for neighbour, lines in neighbours[track]:
            if neighbour not in chains:
                chains[neighbour] = chains[track] + lines
                queue.append(neighbour)
    return chains[end]
