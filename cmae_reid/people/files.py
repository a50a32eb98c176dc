"""The output directory of `link`: its files, and the user's marks and columns, which last from run to run."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid.arrays import UNLABELLED
from cmae_reid.data.feedback import Feedback, FeedbackFile, TrackName, normalise_track_name
from cmae_reid.data.samples import Sample, group_by_track
from cmae_reid.data.track_parts import get_whole_name
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError, format_option
from cmae_reid.people.review_file import ReviewFile
from cmae_reid.people.table import PeopleTable
from cmae_reid.serialization.atomic_write import (
    StrPath,
    check_output_path,
    delete_partial_copies,
    lock_file,
    stage_files,
)

log = logging.getLogger(__name__)

SHOWN_CROP_COUNT = 4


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

    def check_replaceable(self, inputs: Sequence[StrPath | None]) -> None:
        """Refuse to replace an input, or a file that `link` did not write. `read_previous_run` checks the table."""
        check_output_path(self.table_path, "the table of people", lambda _: True, inputs)
        check_output_path(self.review_path, "from `link`", ReviewFile.has_signature, inputs)

    def lock_run(self) -> AbstractContextManager[None]:
        """Serialise runs of `link`, so that a slow run cannot restore the tracks that a later run has erased."""
        return lock_file(self.table_path)

    def lock_feedback(self) -> AbstractContextManager[None]:
        """Serialise the writers of feedback.csv: review servers, and `link` while it replaces its files."""
        return lock_file(self.feedback_path)

    def read_extra_feedback(self, path: StrPath | None) -> Feedback:
        """Return the pairs of `--feedback`, unless `path` is this directory's own feedback.csv."""
        is_own_file = path is not None and Path(path).resolve() == self.feedback_path.resolve()
        return Feedback() if is_own_file and self.feedback_path.exists() else Feedback.read(path)

    def read_previous_run(self, source_tracks: Tracks) -> PreviousRun:
        """Return what this directory holds now.

        Raises:
            InputError: If replacing the files would lose the user's work for any reason but an erased track.
        """
        review = ReviewFile.read(self.review_path) if self.review_path.exists() else None
        table = PeopleTable.read(self.table_path, review.columns if review else ())
        source_names = _normalise_names(source_tracks.names)
        linked_names = _normalise_names(review.track_names) if review else set(table.numbers)
        previous_names = linked_names | table.unlinked_names
        erased_names = {name for name in previous_names - source_names if get_whole_name(name) not in source_names}
        previous = PreviousRun(table, FeedbackFile.read(self.feedback_path), erased_names)

        table.check_annotated_rows(source_names | previous_names)
        if previous_names.isdisjoint(source_names) and any(previous.count_erased_rows()):
            raise InputError(
                f"The source has none of the tracks in {self.table_path}, so the marks and added columns in "
                f"{self.directory} would be deleted. Choose another {format_option('out')}, or delete that directory."
            )
        return previous

    @contextmanager
    def stage_run(self, source_tracks: Tracks) -> Iterator[tuple[PeopleFiles, PreviousRun]]:
        """Yield a staging directory, whose files replace these atomically after the block, and the previous run.

        In the same transaction, feedback.csv loses the rows that name an erased track.
        """
        with ExitStack() as feedback_lock, stage_files(self.directory) as staging_directory:
            staged, previous = PeopleFiles(staging_directory), self.read_previous_run(source_tracks)
            yield staged, previous
            feedback_lock.enter_context(self.lock_feedback())
            delete_partial_copies(self.feedback_path)
            previous = PreviousRun(previous.table, FeedbackFile.read(self.feedback_path), previous.erased_names)
            feedback_count, annotated_count = previous.count_erased_rows()
            if feedback_count:
                staged.feedback_path.write_bytes(previous.retained_feedback.table.to_csv())
        if feedback_count or annotated_count:
            log.warning(
                f"Deleted {feedback_count:,} row(s) of {self.feedback_path} and the added cells of "
                f"{annotated_count:,} row(s) of {self.table_path}, because their tracks are no longer in the source."
            )

    def write_tracks(
        self,
        samples: Sequence[Sample],
        tracks: Tracks,
        columns: Mapping[str, Sequence[Any]],
        rivals: np.ndarray,
        previous: PreviousRun,
        extra_feedback: Feedback,
    ) -> None:
        """Write people.csv and review.json.

        Args:
            columns: The columns of people.csv after camid and track, in order, each with a JSON value for each track.
                `person` and `score` are required.
            rivals: (tracks,) the most similar track of another person, or -1.
            extra_feedback: The pairs of `--feedback`, against which the review page checks its marks.
        """
        rows, records = [], []
        for track, sample_rows in enumerate(group_by_track(samples)):
            camid, name = tracks.names[track]
            rows.append({"camid": camid, "track": name} | {column: values[track] for column, values in columns.items()})
            is_timed = not np.isnan(tracks.start_times[track])
            records.append(
                rows[-1]
                | {
                    "start_time": tracks.start_times[track] if is_timed else None,
                    "end_time": tracks.end_times[track] if is_timed else None,
                    "frame_spans": sorted({span for row in sample_rows if (span := samples[row].frame_span)}),
                    "label": None if tracks.labels[track] == UNLABELLED else int(tracks.labels[track]),
                    "rival": int(rivals[track]),
                    "images": [samples[row].key for row in select_shown_crops(sample_rows)],
                }
            )
        self.review_path.write_bytes(ReviewFile(records, list(columns), extra_feedback).to_json())
        sorted_rows = [rows[index] for index in np.lexsort((tracks.start_times, columns["person"]))]
        self.table_path.write_bytes(previous.table.format_replacement(sorted_rows, previous.erased_names))


@dataclass(frozen=True)
class PreviousRun:
    """The contents of the output directory before a run.

    Attributes:
        erased_names: The normalised names of the tracks that the previous run had, and the source no longer has.
    """

    table: PeopleTable
    feedback: FeedbackFile
    erased_names: set[TrackName]

    @property
    def retained_feedback(self) -> FeedbackFile:
        """feedback.csv without the rows that name an erased track."""
        return self.feedback.delete_rows(lambda name: normalise_track_name(name) in self.erased_names)

    def merge_feedback(self, extra_feedback: Feedback) -> Feedback:
        """Return the retained pairs of feedback.csv, and `extra_feedback`."""
        return Feedback([*self.retained_feedback.list_pairs(), *extra_feedback.pairs])

    def count_erased_rows(self) -> tuple[int, int]:
        """Return the numbers of rows of erased tracks in feedback.csv, and in people.csv with added cells."""
        feedback_count = len(self.feedback.table.rows) - len(self.retained_feedback.table.rows)
        return feedback_count, sum(normalise_track_name(name) in self.erased_names for name in self.table.added_cells)


def _normalise_names(names: Iterable[TrackName]) -> set[TrackName]:
    return set(map(normalise_track_name, names))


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
