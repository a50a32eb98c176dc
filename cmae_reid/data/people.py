"""The files of `link`: people.csv, whose numbers last from run to run, and review.json, which `serve` reads."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid.data.feedback import TrackName, normalise_track_name
from cmae_reid.data.labels import parse_label
from cmae_reid.data.samples import Sample, group_by_track
from cmae_reid.data.tables import escape_formula, read_named_rows
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError
from cmae_reid.serialization.atomic_write import StrPath, check_output_path

COLUMNS = ("camid", "track", "person", "score")
SHOWN_CROP_COUNT = 4
_REVIEW_START = '{"cmae_reid_tracks": '


def select_shown_crops[Item](crops: Sequence[Item], count: int = SHOWN_CROP_COUNT) -> list[Item]:
    """Return at most `count` of a track's crops, evenly spaced."""
    count = min(count, len(crops))
    return [crops[(2 * index + 1) * len(crops) // (2 * count)] for index in range(count)]


@dataclass(frozen=True)
class PeopleFiles:
    """The output directory of `link`."""

    directory: Path

    @property
    def table_path(self) -> Path:
        return self.directory / "people.csv"

    @property
    def review_path(self) -> Path:
        return self.directory / "review.json"

    @property
    def feedback_path(self) -> Path:
        """Where the review page writes."""
        return self.directory / "feedback.csv"

    def check_replaceable(self, inputs: Iterable[StrPath | None]) -> None:
        """Refuse to replace an input, or a file that `link` did not write. `read_numbers` checks the table."""
        check_output_path(self.table_path, "the table of people", lambda _: True, inputs)
        check_output_path(
            self.review_path, "from `link`", lambda path: path.read_bytes().startswith(_REVIEW_START.encode()), inputs
        )

    def read_numbers(self) -> dict[TrackName, int]:
        """Return the person of each track in an earlier people.csv, under the track's normalised name."""
        numbers = {}
        for line, row in read_named_rows(self.table_path, COLUMNS) if self.table_path.exists() else ():
            person = parse_label(row["person"]) or ""
            if not (person.isdecimal() and len(person) < 10):
                raise InputError(
                    f"{self.table_path}, line {line}: person is {row['person']!r}, and not a number from `link`. "
                    "The file would be replaced, so move it or choose another --out."
                )
            numbers[normalise_track_name((row["camid"], row["track"]))] = int(person)
        return numbers

    def write_tracks(
        self, samples: Sequence[Sample], tracks: Tracks, numbers: np.ndarray, scores: np.ndarray, rivals: np.ndarray
    ) -> None:
        """Write both files. The arrays have a value for each track, as in `Links`."""
        records = []
        for track, rows in enumerate(group_by_track(samples)):
            is_timed = not np.isnan(tracks.start_times[track])
            records.append(
                {
                    "camid": tracks.names[track][0],
                    "track": tracks.names[track][1],
                    "person": int(numbers[track]),
                    "score": round(float(scores[track]), 3),
                    "start_time": tracks.start_times[track] if is_timed else None,
                    "end_time": tracks.end_times[track] if is_timed else None,
                    "rival": int(rivals[track]),
                    "images": [samples[row].key for row in select_shown_crops(rows)],
                }
            )
        self.review_path.write_text(f"{_REVIEW_START}{json.dumps(records)}}}")
        with self.table_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            for index in np.lexsort((tracks.start_times, numbers)):
                writer.writerow([escape_formula(records[index][column]) for column in COLUMNS])

    def read_tracks(self) -> list[dict[str, Any]]:
        """Return the records in review.json."""
        try:
            return list(json.loads(self.review_path.read_bytes())["cmae_reid_tracks"])
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(f"{self.directory} has no readable review.json. Give the --out of `link`.") from None


def assign_person_numbers(people: np.ndarray, tracks: Tracks, earlier_numbers: dict[TrackName, int]) -> np.ndarray:
    """Return (tracks,) numbers from 1. An earlier number goes to the person who has most of its tracks."""
    shared_counts: Counter[tuple[int, int]] = Counter()
    for name, person in zip(tracks.names, people.tolist(), strict=True) if earlier_numbers else ():
        if (number := earlier_numbers.get(normalise_track_name(name))) is not None:
            shared_counts[person, number] += 1
    numbers: dict[int, int] = {}
    used_numbers = set()
    for person, number in sorted(shared_counts, key=lambda pair: (-shared_counts[pair], pair[1])):
        if person not in numbers and number not in used_numbers:
            numbers[person] = number
            used_numbers.add(number)
    next_number = max(earlier_numbers.values(), default=0) + 1
    for person in people[np.argsort(tracks.start_times, kind="stable")].tolist():
        if person not in numbers:
            numbers[person], next_number = next_number, next_number + 1
    return np.array([numbers[person] for person in people.tolist()])
