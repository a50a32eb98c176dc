"""The output directory of `link`: its files, and the user's marks and columns, which last from run to run."""

import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid.data.feedback import Feedback, FeedbackFile, TrackName, normalise_track_name
from cmae_reid.data.track_parts import get_whole_name
from cmae_reid.errors import InputError, format_option
from cmae_reid.linking.visits import list_flows
from cmae_reid.model.matcher import Matcher
from cmae_reid.people.page import render_people_page
from cmae_reid.people.review_file import ReviewFile
from cmae_reid.people.table import PeopleTable
from cmae_reid.people.views import SiteView
from cmae_reid.people.visit_tables import check_visit_tables, write_visit_tables
from cmae_reid.serialization.atomic_write import (
    StrPath,
    check_output_path,
    delete_partial_copies,
    is_generated_page,
    lock_file,
    stage_files,
)

log = logging.getLogger(__name__)

MODEL_NAME, PAGE_NAME = "site.cmae", "people.html"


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
        """The path of the feedback file that the review page writes."""
        return self.directory / "feedback.csv"

    def check_replaceable(self, inputs: Sequence[StrPath | None]) -> None:
        """Refuse to replace an input, or a file that `link` did not write. `read_previous_run` checks the table."""
        check_output_path(self.table_path, "the table of people", lambda _: True, inputs)
        check_output_path(self.review_path, "from `link`", ReviewFile.has_signature, inputs)
        check_output_path(self.directory / PAGE_NAME, "a page from cmae-reid", is_generated_page, inputs)
        check_visit_tables(self.directory, inputs)

    def lock_run(self) -> AbstractContextManager[None]:
        """Serialise the writers of the state, so that a slow one cannot restore what a later one has erased."""
        return lock_file(self.table_path)

    def lock_feedback(self) -> AbstractContextManager[None]:
        """Serialise the writers of feedback.csv: review servers, and `link` while it replaces its files."""
        return lock_file(self.feedback_path)

    def read_extra_feedback(self, path: StrPath | None) -> Feedback:
        """Return the pairs of `--feedback`, unless `path` is this directory's own feedback.csv."""
        is_own_file = path is not None and Path(path).resolve() == self.feedback_path.resolve()
        return Feedback() if is_own_file and self.feedback_path.exists() else Feedback.read(path)

    def read_feedback_stamp(self) -> str:
        """Return a value that differs after each change of feedback.csv."""
        try:
            status = self.feedback_path.stat()
        except FileNotFoundError:
            return ""
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"

    def read_previous_run(self, names: Collection[TrackName], is_whole_source: bool) -> PreviousRun:
        """Return what this directory holds now, given the `names` of the tracks that it is going to have.

        With `is_whole_source`, `names` also has the tracks that could not be read.

        Raises:
            InputError: If replacing the files would lose the user's work for any reason but an erased track.
        """
        review = ReviewFile.read(self.review_path) if self.review_path.exists() else None
        table = PeopleTable.read(self.table_path, review.columns if review else ())
        kept_names = _normalise_names(names) | (set() if is_whole_source else table.unlinked_names)
        linked_names = _normalise_names(review.track_names) if review else set(table.numbers)
        previous_names = linked_names | table.unlinked_names
        erased_names = {name for name in previous_names - kept_names if get_whole_name(name) not in kept_names}
        previous = PreviousRun(table, FeedbackFile.read(self.feedback_path), erased_names)

        table.check_annotated_rows(kept_names | previous_names)
        if is_whole_source and previous_names.isdisjoint(kept_names) and any(previous.count_erased_rows()):
            raise InputError(
                f"The source has none of the tracks in {self.table_path}, so the marks and added columns in "
                f"{self.directory} would be deleted. To add its tracks, give {format_option('append')}. Otherwise "
                f"choose another {format_option('out')}, or delete that directory."
            )
        return previous

    def write_views(
        self,
        view: SiteView,
        removed_names: Collection[TrackName] = (),
        source_names: Collection[TrackName] | None = None,
        model: Matcher | None = None,
    ) -> None:
        """Replace the tables and the page in one transaction, in which feedback.csv loses the rows of erased tracks.

        Args:
            removed_names: Tracks that are erased, beside those that the previous views had and `view` has not.
            source_names: The tracks of a source that has replaced all others, with any that could not be read.
            model: A model to save beside the views.
        """
        with ExitStack() as feedback_lock, stage_files(self.directory) as staging_directory:
            staged = PeopleFiles(staging_directory)
            previous = self.read_previous_run(source_names or view.tracks.names, source_names is not None)
            erased_names = previous.erased_names | _normalise_names(removed_names)
            staged.review_path.write_bytes(ReviewFile.from_view(view).to_json())
            staged.table_path.write_bytes(previous.table.format_replacement(_list_rows(view), erased_names))
            write_visit_tables(staging_directory, view.visits, list_flows(view.visits, view.tracks), view.tracks)
            (staging_directory / PAGE_NAME).write_bytes(render_people_page(view, self.directory))
            if model:
                model.save(staging_directory / MODEL_NAME)

            feedback_lock.enter_context(self.lock_feedback())
            delete_partial_copies(self.feedback_path)
            previous = PreviousRun(previous.table, FeedbackFile.read(self.feedback_path), erased_names)
            feedback_count, annotated_count = previous.count_erased_rows()
            if feedback_count:
                staged.feedback_path.write_bytes(previous.retained_feedback.table.to_csv())
        if source_names is not None and (feedback_count or annotated_count):
            log.warning(
                f"Deleted {feedback_count:,} row(s) of {self.feedback_path} and the added cells of "
                f"{annotated_count:,} row(s) of {self.table_path}, because their tracks are no longer in the source."
            )


def _list_rows(view: SiteView) -> list[dict[str, Any]]:
    """Return the rows of people.csv, by person and time."""
    return [view.get_row(index) for index in np.lexsort((view.tracks.start_times, view.numbers)).tolist()]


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
