"""Every change to the state of `link`: new tracks, another model, expiry and erasure. Views follow the state."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path

from cmae_reid.data.feedback import Feedback, FeedbackFile, TrackName, get_pair_key, normalise_track_name
from cmae_reid.data.track_parts import cut_marked_tracks
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError, format_option
from cmae_reid.gallery.maintenance import calibrate_if_needed
from cmae_reid.linking.linker import TrackLinker
from cmae_reid.linking.switches import compute_site_distance
from cmae_reid.model.matcher import Matcher
from cmae_reid.people.batches import Batch, add_hub_penalties, create_records, encode_batch
from cmae_reid.people.continuation import find_continuations, merge_arrivals
from cmae_reid.people.crop_directories import erase_cropped_tracks
from cmae_reid.people.events import Change
from cmae_reid.people.files import PeopleFiles
from cmae_reid.people.migration import encode_records_again, inherit_numbers, list_assignments, read_unencoded_records
from cmae_reid.people.records import TrackRecord
from cmae_reid.people.relinking import Relinker, Update
from cmae_reid.people.retention import (
    DAY_SECONDS,
    Cutoffs,
    exclude_erased,
    exclude_expired,
    hash_marked_pair,
    list_tombstones,
)
from cmae_reid.people.state import SiteSettings, SiteState
from cmae_reid.people.track_images import delete_unlisted_images, write_track_images
from cmae_reid.people.views import SiteView
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.workflows.video_outputs import erase_video_tracks, write_video_outputs

log = logging.getLogger(__name__)


class UnknownPersonError(InputError):
    """No stored track has that person's number."""


class SiteWriter:
    """The output directory of `link`, or with None a state in memory. Call its methods inside `lock_site`.

    Attributes:
        settings: Those of the state when the lock was taken. Each transaction stores them.
        loaded_matcher: The model that was last given or read.
        video_failures: A message for each video that the last `write_views` or removal could not render.
    """

    def __init__(self, directory: Path | None, device: str = "auto") -> None:
        self.directory, self.device = directory, device
        self.files = None if directory is None else PeopleFiles(directory)
        self.state, self.settings = SiteState(directory), SiteSettings()
        self.loaded_matcher: Matcher | None = None
        self.video_failures: list[str] = []

    def close(self) -> None:
        self.state.gallery.close()

    def check_outputs(self, inputs: Sequence[StrPath]) -> None:
        """Raise if a view would replace one of `inputs`, or a file that `link` did not write. It needs no lock."""
        if self.files:
            self.files.check_replaceable(inputs)

    def read_extra_feedback(self, path: StrPath | None) -> Feedback:
        """Return the pairs of `--feedback`, but for those that have named an erased or expired track."""
        pairs = (self.files.read_extra_feedback(path) if self.files else Feedback.read(path)).pairs
        tombstones = self.state.find_tombstones(list(map(hash_marked_pair, pairs)))
        return Feedback([pair for pair in pairs if hash_marked_pair(pair) not in tombstones])

    def check_batch(self, batch: Batch, extra_feedback: Feedback, is_whole_source: bool) -> None:
        """Raise if the batch cannot be linked, or if writing the result would lose tracks or the user's work."""
        tracks = Tracks.from_samples(batch.samples)
        TrackLinker().check_tracks(tracks)
        previous = self.files and self.files.read_previous_run(tracks.names, is_whole_source)
        if not is_whole_source:
            return
        marks = previous.merge_feedback(extra_feedback) if previous else extra_feedback
        cut_marked_tracks(batch.samples, marks)  # Raises if the marks cannot hold.
        digests, stored = set(batch.digests), self.state.list_records() if self.settings.is_appended else []
        if missing_count := sum(digests.isdisjoint(record.digests) for record in stored if record.digests):
            raise InputError(
                f"{self.directory} has {missing_count:,} appended track(s) that the source lacks. Give "
                f"{format_option('append')} to keep them, or {format_option('remove_person')} to erase somebody, or "
                f"choose another {format_option('out')}."
            )

    @contextmanager
    def lock_site(self) -> Iterator[None]:
        """Exclude other threads and processes, and read the settings. A directory without a gallery gets one."""
        with self.files.lock_run() if self.files else nullcontext():
            self.settings = self.state.read_settings()
            if self.files and not self.state.exists and (records := read_unencoded_records(self.files)):
                self.settings.next_person = max(record.person for record in records) + 1
                self.settings.latest_time = max(record.end_time or 0 for record in records)
                with self.state.begin_transaction(self.settings):
                    self.state.put_records(records)
                    self.state.log_changes(list_assignments(records), self.settings)
            yield

    def save_settings(self) -> None:
        with self.state.begin_transaction(self.settings):
            pass

    def _set_matcher(self, matcher: Matcher) -> None:
        self.loaded_matcher, self.state.hub_columns = matcher, matcher.encoders.hub_columns

    @property
    def matcher(self) -> Matcher:
        """The state's model. It is read again if another process has replaced it."""
        model_id = self.state.gallery.model_id
        if self.loaded_matcher is None or model_id not in (None, self.loaded_matcher.encoders.model_id):
            if model_id is None:
                raise InputError(f"{self.directory} has no model yet. Give {format_option('model')}.")
            self._set_matcher(self.state.gallery.read_matcher(self.device))
        assert self.loaded_matcher
        return self.loaded_matcher

    def use_model(self, matcher: Matcher, arriving_digests: Collection[str] = ()) -> None:
        """Make `matcher` the state's model. If it had another, the tracks are encoded again and keep their numbers."""
        assert self.directory
        if matcher.encoders.model_id != self.state.gallery.model_id:
            records = self.state.list_records()
            encode_records_again(records, matcher, self.directory, arriving_digests)
            with self.state.begin_transaction(self.settings):
                self.state.clear_tracks(matcher)
                self.state.put_records(records)
        self._set_matcher(matcher)

    def _create_relinker(self, matcher: Matcher) -> Relinker:
        linker = TrackLinker(self.settings.min_probability, self.settings.transit_times, matcher.transit_times)
        return Relinker(self.state, self.settings, linker)

    def set_extra_feedback(self, feedback: Feedback, keeps_other_files: bool) -> None:
        """Replace the stored pairs of `--feedback`: all of them, or those from the same file."""
        paths = {pair.path for pair in feedback.pairs}
        pairs = [
            pair for pair in self.settings.get_extra_feedback().pairs if keeps_other_files and pair.path not in paths
        ]
        self.settings.extra_feedback = list(map(astuple, [*pairs, *feedback.pairs]))

    def read_marks(self) -> Feedback:
        own_pairs = FeedbackFile.read(self.files.feedback_path).list_pairs() if self.files else []
        return Feedback([*own_pairs, *self.settings.get_extra_feedback().pairs])

    def _encode_tracks(self, batch: Batch, matcher: Matcher, marks: Feedback) -> tuple[list[TrackRecord], list[str]]:
        batch, codes, failures = encode_batch(matcher, batch)
        if not len(batch):
            return [], failures
        site_distance = max(compute_site_distance(codes), self.settings.site_distance)
        return create_records(batch, codes, marks, site_distance, self.directory), failures

    def _write_images(self, records: Sequence[TrackRecord], batch: Batch) -> None:
        if self.directory:
            write_track_images(self.directory, records, dict(zip(batch.digests, batch.samples, strict=True)))

    def replace_tracks(self, batch: Batch, matcher: Matcher, marks: Feedback) -> list[str]:
        """Link `batch` afresh, and store it in place of all tracks. Return a message for each unreadable crop."""
        self._set_matcher(matcher)
        self.settings.site_distance, self.settings.camera_changes = 0.0, {}
        records, failures = self._encode_tracks(batch, matcher, marks)
        if failures and not records:
            raise InputError("None of the site's images could be read.")
        add_hub_penalties(records, matcher)
        previous = self.state.list_records()
        inherit_numbers(records, previous)
        inherited_numbers, names = {record.person for record in records}, {record.name for record in records}
        relinker = self._create_relinker(matcher)
        relinker.compare_marks(records, marks)
        changes = relinker.link_records(records, marks)
        changes += [Change("erased", number) for number in sorted({r.person for r in previous} - inherited_numbers)]
        self._write_images(records, batch)
        self._drop_unknown_pairs(marks, records)
        with self.state.begin_transaction(self.settings):
            self.state.delete_records([record for record in previous if record.name not in names])
            self.state.clear_tracks(matcher)
            self.state.put_records(records)
            self.state.log_changes(changes, self.settings)
        calibrate_if_needed(self.state.gallery, matcher=matcher)
        return failures

    def append_tracks(
        self, batch: Batch, is_single_track: bool = False, expiry_interval: float = 0
    ) -> tuple[list[TrackName], list[str]]:
        """Store and link what is new in `batch`. Return the stored names of its tracks, and the failures.

        A single track may be linked provisionally. `expiry_interval` is as in `expire_tracks`.
        """
        batch, tombstones = exclude_erased(batch, self.state)
        batch = exclude_expired(batch, self.settings)
        self.expire_tracks(expiry_interval)
        if not (len(batch) or self.state.gallery.has_model):
            self.save_settings()
            return [], []
        matcher, feedback_stamp = self.matcher, self.files.read_feedback_stamp() if self.files else ""
        is_provisional = is_single_track and feedback_stamp == self.settings.feedback_stamp
        marks = None if is_provisional else self.read_marks()

        continuations = find_continuations(batch, self.state)
        arrivals, failures = self._encode_tracks(continuations.new_crops, matcher, marks or Feedback())
        arrivals = merge_arrivals(arrivals, continuations, self.state, self.settings.site_distance)
        add_hub_penalties([arrival for arrival in arrivals if arrival.code is not None], matcher)

        relinker, update = self._create_relinker(matcher), None
        if is_provisional and len(arrivals) <= 1:
            update = relinker.assign_provisionally(arrivals[0]) if arrivals else Update()
        if update is None:
            marks = marks or self.read_marks()
            update = relinker.revise_people(arrivals, marks)
            self.settings.feedback_stamp = feedback_stamp
            self._drop_unknown_pairs(marks, arrivals)
        self.settings.is_appended |= bool(arrivals)
        self._write_images(arrivals, batch)
        with self.state.begin_transaction(self.settings):
            self.state.add_tombstones(tombstones)
            self.state.put_records(update.records)
            self.state.log_changes(update.changes, self.settings)
        if marks is not None:
            calibrate_if_needed(self.state.gallery, matcher=matcher)
        return continuations.names, failures

    def _drop_unknown_pairs(self, marks: Feedback, arrivals: Sequence[TrackRecord]) -> None:
        """Log the marks that name no track. Those from `--feedback` are not stored, as the track may be erased."""
        if not marks.pairs:
            return
        stored = self.state.find_namesakes(name for pair in marks.pairs for name in (pair.first, pair.second))
        names = {normalise_track_name(record.name) for record in [*arrivals, *stored]}
        if unknown := [pair for pair in marks.pairs if not get_pair_key(pair.first, pair.second) <= names]:
            log.info(
                f"{len(unknown):,} mark(s) name a track that is not stored, and have no effect. The first is in "
                f"{unknown[0].path}, line {unknown[0].line}."
            )
            pairs = set(self.settings.get_extra_feedback().pairs) - set(unknown)
            self.settings.extra_feedback = sorted(map(astuple, pairs))

    def expire_tracks(self, interval: float = 0) -> None:
        """Delete the tracks that are older than `keep_days`, unless that was done within `interval` of that period."""
        if self.settings.keep_days is None:
            return
        cutoffs = Cutoffs.from_settings(self.settings)
        elapsed = max(now - then for now, then in zip(cutoffs, self.settings.expiry_cutoffs, strict=True))
        if elapsed >= interval * self.settings.keep_days * DAY_SECONDS:
            self.settings.expiry_cutoffs, records = cutoffs, self.state.list_records()
            if expired := list(filter(cutoffs.is_expired, records)):
                self._remove_tracks(expired, records, cutoffs=cutoffs)

    def remove_people(self, numbers: Collection[int]) -> int:
        """Erase these people from the state and from every file, or nobody. Return the number of their tracks."""
        erased = self.state.find_people(numbers)
        for number in set(numbers) - {record.person for record in erased}:
            successor = self.state.find_successor(number)
            cause = f"has been joined to person {successor}" if successor != number else f"is not in {self.directory}"
            raise UnknownPersonError(f"Person {number} {cause}. Nothing was removed.")
        namesakes = self.state.find_namesakes(record.name for record in erased)
        tombstones = list_tombstones(erased, [record for record in namesakes if record.person not in numbers])
        assert self.directory
        erase_cropped_tracks(erased, self.directory)
        self._remove_tracks(erased, self.state.list_records(), tombstones)
        return len(erased)

    def _remove_tracks(
        self,
        removed: Sequence[TrackRecord],
        records: Sequence[TrackRecord],
        tombstones: Sequence[int] = (),
        cutoffs: Cutoffs | None = None,
    ) -> None:
        """The files go first, so that an interrupted removal still finds the tracks when it is run again."""
        names, keys = {record.name for record in removed}, {record.key for record in removed}
        normalised_names, kept_pairs, tombstones = set(map(normalise_track_name, names)), [], list(tombstones)
        for pair in self.settings.get_extra_feedback().pairs:
            if normalised_names.isdisjoint(get_pair_key(pair.first, pair.second)):
                kept_pairs.append(astuple(pair))
            else:
                tombstones.append(hash_marked_pair(pair))
        self.settings.extra_feedback = kept_pairs
        self.settings.provisional_keys = [key for key in self.settings.provisional_keys if key not in keys]

        view = SiteView([record for record in records if record.name not in names], self.settings)
        assert self.files
        expiry_time = cutoffs.end_time if cutoffs else None
        self.video_failures = erase_video_tracks(self.files.directory, names, view.numbers_by_name, expiry_time)
        self.files.write_views(view, removed_names=names)
        delete_unlisted_images(self.files.directory, view.records)
        erased_people = [] if cutoffs else sorted({record.person for record in removed})
        with self.state.begin_transaction(self.settings):
            self.state.add_tombstones(tombstones)
            self.state.delete_records(removed, cutoffs.added if cutoffs else 0)
            self.state.log_changes([Change("erased", number) for number in erased_people], self.settings)

    def read_view(self) -> SiteView:
        return SiteView(self.state.list_records(), self.settings)

    def write_views(
        self,
        view: SiteView,
        source_names: Collection[TrackName] | None = None,
        model: Matcher | None = None,
        render: bool = False,
    ) -> None:
        """Bring every file up to date. `source_names` and `model` are as in `PeopleFiles.write_views`."""
        if self.files:
            self.files.write_views(view, source_names=source_names, model=model)
            delete_unlisted_images(self.files.directory, view.records)
            self.video_failures = write_video_outputs(self.files.directory, view.numbers_by_name, render)
