"""`Gallery`: named codes to search, in memory, in one file or in Milvus."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cmae_reid.arrays import format_label, validate_matrix
from cmae_reid.data.samples import Sample, compute_track_means, group_by_track
from cmae_reid.data.times import Time, to_timestamp
from cmae_reid.errors import InputError, format_call, format_option
from cmae_reid.gallery import kept_images
from cmae_reid.gallery.labels import (
    Spellings,
    broadcast_column,
    compute_track_areas,
    parse_areas,
    parse_keys,
    parse_labels,
)
from cmae_reid.gallery.ranking import Hits, Ranker
from cmae_reid.gallery.thresholds import ThresholdCalibrator, Thresholds
from cmae_reid.model.true_matches import View
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.serialization.container import SavedFile, pack_container
from cmae_reid.stores.approximate_index import MIN_ENTRIES
from cmae_reid.stores.entries import (
    Entry,
    SearchFilter,
    compute_tags,
    hash_person_name,
    hash_track,
    list_identifying_tags,
    list_tombstones,
)
from cmae_reid.stores.model_files import open_store
from cmae_reid.stores.sqlite_store import SQLiteStore
from cmae_reid.stores.store import SearchParameters, Store, is_milvus

if TYPE_CHECKING:
    from cmae_reid.model.matcher import Matcher

MAX_TRACK_GAP_SECONDS = 600


def check_hit_count(k: Any) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k must be a whole number of at least 1, but is {k!r}.")


def _check_dim(dim: Any) -> int:
    if not isinstance(dim, int | np.integer) or dim < 1:
        raise InputError(f"dim must be the number of values in a code, but is {dim!r}.")
    return int(dim)


class Gallery:
    """Gallery codes under unique keys. It is thread-safe.

    Search is exact unless `recall` is given. Then a compressed scan finds that share of the true ten nearest, once
    its parameters are tuned on probe codes: those given to `calibrate`, or else the first ones searched for.
    """

    store: Store
    _unsaved_deletions: list[Entry] | None = None
    """Deleted entries whose kept images `save` will delete. None if each change is committed immediately."""
    _calibrator: ThresholdCalibrator | None = None

    def __init__(self, dim: int, recall: float | None = None) -> None:
        self.store = SQLiteStore(_check_dim(dim))
        self.recall, self._unsaved_deletions = recall, []

    @classmethod
    def open(cls, location: StrPath, dim: int | None = None) -> Self:
        """Open a file or `milvus://HOST:PORT/COLLECTION`, to which each change is written at once.

        Other writers' commits are visible. With `dim`, the first write creates the gallery if it does not exist.
        """
        gallery = cls.__new__(cls)
        gallery.store = open_store(location, None if dim is None else _check_dim(dim))
        return gallery

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a file that only `save` writes. Other writers' commits are visible until the first local change."""
        if is_milvus(path):
            return cls.open(path)
        gallery = cls.__new__(cls)
        gallery.store = SQLiteStore.open(Path(path), live=False)
        gallery._unsaved_deletions = []
        return gallery

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write this gallery to a file.

        A file that it was loaded from or saved to is replaced, unless another writer has changed it since. Any other
        existing gallery is replaced only with `overwrite`, and a file of another kind never is.
        """
        if str(path) == self.store.name and is_milvus(path):
            return
        if is_milvus(path) or not isinstance(self.store, SQLiteStore):
            raise InputError("Only a file can be saved as a file. To copy to or from Milvus, use `cmae-reid index`.")
        self.store.save_to(Path(path), overwrite)
        kept_images.delete_kept_images(path, self._unsaved_deletions or ())

    def close(self) -> None:
        """Release the file or the connection."""
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_setting(self, name: str) -> Any:
        with self.store.lock_for_reading():
            return self.store.settings[name]

    @property
    def dim(self) -> int:
        """The number of values in a code."""
        return self._get_setting("dim")

    @property
    def model_id(self) -> str | None:
        """The id of the model whose codes the gallery holds, if it is known."""
        return self._get_setting("model_id")

    @property
    def has_model(self) -> bool:
        """Whether the gallery contains its model."""
        return self._get_setting("has_model")

    @property
    def recall(self) -> float | None:
        return self._get_setting("recall")

    @recall.setter
    def recall(self, recall: float | None) -> None:
        recall = check_recall(recall)
        if recall != self.recall:
            with self.store.lock_for_writing():
                self.store.set_recall(recall)

    @property
    def effort(self) -> SearchParameters | None:
        """The calibrated search parameters and their measured recall. None if uncalibrated, so that search is exact."""
        with self.store.lock_for_reading():
            return self.store.effort

    def __len__(self) -> int:
        with self.store.lock_for_reading():
            return len(self.store)

    def __contains__(self, key: object) -> bool:
        with self.store.lock_for_reading():
            return isinstance(key, str) and bool(self.store.find_entries("key", [key]))

    def lock_for_reading(self) -> AbstractContextManager[None]:
        """Return a context in which every call sees one state of the gallery."""
        return self.store.lock_for_reading()

    def lock_for_writing(self) -> AbstractContextManager[None]:
        """Return a context whose changes are one transaction."""
        return self.store.lock_for_writing()

    def lock_for_searching(self) -> AbstractContextManager[None]:
        """As `lock_for_reading`, but a Milvus gallery may reuse recently cached settings."""
        return self.store.lock_for_searching()

    @property
    def location(self) -> str:
        """The file or the address that the gallery was opened from."""
        return self.store.name

    @property
    def writes_immediately(self) -> bool:
        """Whether each change is committed immediately, as after `open`, and not only by `save`."""
        return self._unsaved_deletions is None

    @property
    def revision(self) -> object:
        """A value that differs after every change."""
        with self.store.lock_for_reading():
            return self.store.revision

    def verify_checksums(self) -> None:
        """Read every block of the file, and raise a `StorageError` if one is corrupt."""
        with self.store.lock_for_reading():
            self.store.verify_checksums()

    def find_entries(self, keys: str | Iterable[str]) -> list[Entry]:
        """Return the entries that have these keys, in no order."""
        with self.store.lock_for_reading():
            return self.store.find_entries("key", parse_keys(keys))

    def entries(self) -> list[Entry]:
        """Return all entries, sorted by key."""
        with self.store.lock_for_reading():
            return sorted(self.store.iterate_entries(), key=lambda entry: entry.key)

    def require_model(self, model_id: str | None) -> None:
        """Raise if `model_id` differs from the gallery's. None, as for a plain array, is accepted."""
        if model_id and self.model_id not in (None, model_id):
            raise InputError(
                f"This gallery was made by model {self.model_id}, not {model_id}, and their codes cannot be compared. "
                "Use that model, or index into a new gallery."
            )

    def check_model(self, matcher: Matcher) -> None:
        """Raise if the matcher's id or dimension differs from the gallery's."""
        self.require_model(matcher.encoders.model_id)
        if matcher.dim != self.dim:
            raise InputError(f"This gallery has codes of {self.dim} values, but the model's have {matcher.dim}.")

    @property
    def is_linked(self) -> bool:
        """Whether this is the state of `link`, whose entries are tracks and whose people are numbers."""
        with self.store.lock_for_reading():
            return "link" in self.store.settings

    def check_editable(self) -> None:
        """Raise for the state of `link`, whose other files would not follow a change."""
        if self.is_linked:
            raise InputError(
                f"{self.location} is the state of `link`. Add tracks with `{format_call('link', 'append')}`, and erase "
                f"them with `{format_call('link', 'remove_person')}` or `{format_call('link', 'keep_days')}`."
            )

    def attach(self, matcher: Matcher) -> None:
        """Keep the model inside the gallery, so that the commands can use it. `add` does this for a matcher's codes."""
        with self.store.lock_for_writing():
            self.check_model(matcher)
            if not self.has_model:
                self.store.write_model(b"".join(pack_container(matcher.to_parts())))
                self.store.settings.update(model_id=matcher.encoders.model_id, has_model=True)

    def model_file(self) -> SavedFile:
        """Return the stored model, as `load_model_file` does."""
        return self.store.read_model_file()

    def read_matcher(self, device: str = "auto") -> Matcher:
        """Return the stored model, on `device`."""
        from cmae_reid.model.matcher import Matcher

        return Matcher.from_file(self.model_file()).to_device(device)

    def _validate_codes(self, codes: Any, name: str) -> np.ndarray:
        self.require_model(getattr(codes, "model_id", None))
        rows = validate_matrix(codes[None] if getattr(codes, "ndim", 0) == 1 else codes, name, self.dim)
        return np.ascontiguousarray(rows, np.float32)

    def add(
        self,
        codes: Any,
        keys: str | Iterable[str],
        pids: object = None,
        camids: object = None,
        tracks: object = None,
        times: Time | Iterable[Time | None] | None = None,
        areas: object = None,
    ) -> None:
        """Add (entries, dim) codes, all of them or none.

        Each of `pids`, `camids`, `tracks`, `times` and `areas` is one value for all codes, or a sequence with one for
        each. People, cameras and tracks are stored as strings. An area is the number of pixels in the image.
        """
        rows, keys = self._validate_codes(codes, "codes"), parse_keys(keys)
        if len(keys) != len(rows):
            raise InputError(f"keys has {len(keys)} values for {len(rows)} codes. Give one for each code.")
        columns: dict[str, list[Any]] = {"keys": keys}
        for name, labels in (("pids", pids), ("camids", camids), ("tracks", tracks)):
            columns[name] = list(map(format_label, broadcast_column(labels, name, len(rows))))
        columns["times"] = list(map(to_timestamp, broadcast_column(times, "times", len(rows))))
        entries = list(map(Entry, *columns.values(), [round(time.time(), 3)] * len(rows), strict=True))
        if areas is not None:
            areas = parse_areas(areas, "areas", len(rows))
            entries = [entry._replace(area=area) for entry, area in zip(entries, areas, strict=True)]
        with self.store.lock_for_writing():
            self.check_editable()
            duplicates = [key for key, count in Counter(keys).items() if count > 1]
            duplicates += [entry.key for entry in self.store.find_entries("key", keys)]
            if duplicates:
                raise InputError(
                    f"The key {duplicates[0]!r} would be in the gallery twice. To replace it, remove it first."
                )
            if matcher := getattr(codes, "matcher", None):
                self.attach(matcher)
            self.store.settings["model_id"] = self.model_id or getattr(codes, "model_id", None)
            self.store.put_entries(entries, rows)
            self.store.remove_tombstones(compute_tags("key", keys))

    @cached_property
    def spellings(self) -> Spellings:
        """The stored spellings of people and cameras."""
        return Spellings(self.store)

    def remove(self, keys: str | Iterable[str] = (), pids: object = ()) -> int:
        """Erase these keys and every entry of these people, or nothing if one is unknown. Returns the number."""
        people = parse_labels(pids)
        with self.store.lock_for_writing():
            return self.erase_entries(self.match_entries(keys, people), people)

    def match_entries(self, keys: str | Iterable[str] = (), pids: object = ()) -> list[Entry]:
        """Return the entries that `remove` would erase for these keys and people, each of which must be known."""
        keys, people = parse_keys(keys), parse_labels(pids)
        with self.store.lock_for_reading():
            self.check_editable()
            by_key = self.store.find_entries("key", keys)
            by_person = self._find_people(people) if people else []
        if missing := set(keys) - {entry.key for entry in by_key}:
            raise InputError(f"The key {missing.pop()!r} is not in the gallery. Nothing was removed.")
        return list(dict.fromkeys(by_key + by_person))

    def _find_people(self, pids: Sequence[str]) -> list[Entry]:
        """Return their entries under any spelling, and the unlabelled entries of the same tracks or content."""
        names = {hash_person_name(pid): pid for pid in pids}
        labelled = self.store.find_by_erasure_tags(names.keys())
        if unknown := names.keys() - {hash_person_name(entry.pid) for entry in labelled}:
            raise InputError(f"The person {names[unknown.pop()]!r} is not in the gallery. Nothing was removed.")

        unlabelled: dict[int, list[Entry]] = defaultdict(list)
        if track_tags := {hash_track(entry) for entry in labelled if entry.track is not None}:
            for entry in self.store.find_by_erasure_tags(track_tags):
                unlabelled[hash_track(entry)].append(entry)
        found = list(labelled)
        for entry in labelled:
            candidates = unlabelled[hash_track(entry)]
            found += [other for other in candidates if _is_same_recording(entry, other)]
            candidates[:] = [other for other in candidates if not _is_same_recording(entry, other)]
        return found + [copy for copy in self._find_copies(found) if copy.pid is None]

    def _find_copies(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return every entry that has the content of one of `entries`."""
        return self.store.find_entries("digest", [entry.digest for entry in entries if entry.digest])

    def erase_entries(self, entries: Sequence[Entry], people: Sequence[str] = (), expired: Sequence[Entry] = ()) -> int:
        """Remove `entries` and `expired`, and add tombstones for them and for `people`."""
        keys = {entry.key for entry in chain(entries, expired)}
        if not keys:
            return 0
        with self.store.lock_for_writing():
            remaining_names = defaultdict(set)
            for copy in self._find_copies(chain(entries, expired)):
                if copy.key not in keys and copy.pid is not None:
                    remaining_names[copy.digest].add(hash_person_name(copy.pid))
            tombstones = [hash_person_name(pid) for pid in people]
            for group, is_expired in ((entries, False), (expired, True)):
                for entry in group:
                    is_shared = bool(remaining_names[entry.digest] - {hash_person_name(entry.pid)})
                    tombstones += list_tombstones(entry, is_expired, is_shared)
            # In this order, a retry completes an interrupted erasure in a store without transactions.
            self.store.add_tombstones(np.array(tombstones, np.int64))
            self.delete_entries(sorted(keys))
        return len(keys)

    def delete_entries(self, keys: Sequence[str]) -> None:
        """Remove these entries from storage, without adding tombstones."""
        with self.store.lock_for_writing():
            self.check_editable()
            self.drop_training_codes()
            enrolments = self.find_entries(key for key in keys if kept_images.DIRECTORY_SUFFIX in key)
            if self._unsaved_deletions is None:  # Images first, so that a retry finds the entries of any that remain.
                kept_images.delete_kept_images(self.location, enrolments)
            else:
                self._unsaved_deletions += enrolments
            self.store.delete_entries(keys)
            self.store.purge_deleted()

    def delete_erased_images(self) -> None:
        """Delete the kept images of entries that were erased from a copy which has since replaced this file."""
        kept_images.delete_erased_images(self.store)

    def drop_training_codes(self) -> None:
        """Replace a model from before format 4, which can hold unnamed codes of its training probes."""
        with self.store.lock_for_writing():
            if self.has_model and not self.store.settings.get("model_is_anonymous"):
                matcher = self.read_matcher("cpu")
                if (cleared := matcher.without_training_codes()) is not matcher:
                    self.store.write_model(b"".join(pack_container(cleared.to_parts())))
                self.store.settings["model_is_anonymous"] = True

    def count_untimed(self) -> int:
        """Return the number of entries that have no time, which `since` and `until` exclude."""
        with self.store.lock_for_reading():
            return self.store.count_untimed()

    def check_tombstones(self, entries: Sequence[Entry]) -> list[bool]:
        """Return True for each entry that matches no tombstone of its own or of its person."""
        tag_lists = [list_identifying_tags(entry) for entry in entries]
        with self.store.lock_for_reading():
            tombstoned = set(self.store.find_tombstones(np.array(list(chain(*tag_lists)), np.int64)).tolist())
        return [tombstoned.isdisjoint(tags) for tags in tag_lists]

    def readmit(self, entries: Sequence[Entry]) -> None:
        """Remove the tombstones of these entries and their people."""
        if not all(self.check_tombstones(entries)):
            with self.store.lock_for_writing():
                self.store.remove_tombstones(np.array(list(chain(*map(list_identifying_tags, entries))), np.int64))

    def calibrate(self, probes: Any) -> None:
        """Tune the search parameters for `recall`, on a few hundred representative (n, dim) probe codes."""
        if not len(sample := self._validate_codes(probes, "probes")):
            raise InputError("There are no probes to calibrate on. Give a few hundred.")
        if self.recall is not None:
            with self.store.lock_for_writing():
                self.store.calibrate_recall(sample)

    def search(
        self,
        probes: Any,
        k: int = 10,
        by_person: bool = False,
        exclude_camid: object = None,
        *,
        camid: object = None,
        since: Time | None = None,
        until: Time | None = None,
        tracks: object = None,
        own_camid: object = None,
        false_match_rate: float | None = None,
        probe_camid: object = None,
        probe_areas: object = None,
        other_cameras: bool = False,
        by_gallery_track: bool = False,
        transit_times: bool = False,
        probe_time: Time | Iterable[Time | None] | None = None,
        matcher: Matcher | None = None,
    ) -> Hits:
        """Return the k nearest entries of each of the (probes, dim) codes.

        Args:
            by_person: Give only the nearest entry of each person.
            camid, exclude_camid: A camera or several, to search among or to leave out.
            since, until: The first and the last time of an entry. Entries without a time are then left out.
            tracks: One name for all probes, or one for each. There is a row for each track, in order of appearance.
            own_camid: The probes' camera, which is left out if the gallery has it.
            false_match_rate: The chance that an impostor's search has a hit in `Hits.accepted`.
            probe_camid, probe_areas: The camera and the number of pixels of all probes or of each, which select the
                evidence for "no match" and for the true-match rate. The default camera is `own_camid`.
            other_cameras: Leave out each probe's `probe_camid`.
            by_gallery_track: Give only the nearest entry of each gallery track.
            transit_times: Also rank by a site model's delays between cameras, from `probe_camid` and `probe_time`.
            matcher: The gallery's model, if it has been read already.
        """
        check_hit_count(k)
        with self.store.lock_for_searching():
            own_cameras = parse_labels(own_camid)
            if probe_camid is None and len(own_cameras) == 1:
                probe_camid = own_cameras[0]
            codes = self._validate_codes(probes, "probes")
            samples = _parse_probe_labels(len(codes), probe_camid, tracks, probe_time)
            areas = parse_areas(probe_areas, "probe_areas", len(codes))
            _check_probe_labels(samples, other_cameras, transit_times)
            if tracks is not None:
                groups = group_by_track([Sample("", track=sample.track) for sample in samples])
                codes, areas = compute_track_means(codes, groups), compute_track_areas(areas, groups)
                samples = [_summarise_track([samples[row] for row in rows]) for rows in groups]

            search_filter = self.parse_filter(camid, exclude_camid, since, until)
            transit_model = (matcher or self.read_matcher("cpu")) if transit_times else None
            ranker = Ranker(int(k), by_person, by_gallery_track, other_cameras, transit_model)
            own_filter = replace(search_filter, excluded=(*search_filter.excluded, *own_cameras))
            hits = ranker.find_hits(self.store, codes, samples, own_filter)
            if by_person and hits.keys.size and not self._has_labelled_entries(hits):
                raise InputError(
                    f"{format_option('by_person')} needs labelled entries, and this gallery has none. Omit the option."
                )
            if false_match_rate is None:
                return hits

            views = [View.from_image(sample.camid, area) for sample, area in zip(samples, areas, strict=True)]
            thresholds = self._get_calibrator(matcher).compute_thresholds(
                codes, views, false_match_rate, search_filter, other_cameras or bool(own_cameras)
            )
        verdicts = thresholds.compute_verdicts(hits.distances.min(axis=1, initial=np.inf))
        return replace(
            hits, thresholds=thresholds.distances, true_match_rates=thresholds.true_match_rates, verdicts=verdicts
        )

    def _has_labelled_entries(self, hits: Hits) -> bool:
        """Return whether any entry has a pid. The store is scanned only if none of `hits` has one."""
        pids = chain(hits.pids.flat, (entry.pid for entry in self.store.iterate_entries()))
        return any(pid is not None for pid in pids)

    def compute_thresholds(
        self,
        probes: Any,
        false_match_rate: float,
        *,
        probe_camid: object = None,
        probe_areas: object = None,
        other_cameras: bool = False,
        camid: object = None,
        exclude_camid: object = None,
        since: Any = None,
        until: Any = None,
        matcher: Matcher | None = None,
    ) -> Thresholds:
        """Return the threshold and the expected true-match rate of each of the (probes, dim) codes.

        Args:
            probe_camid, probe_areas, other_cameras, camid, exclude_camid, since, until, matcher: As in `search`.
        """
        with self.store.lock_for_searching():
            codes = self._validate_codes(probes, "probes")
            camids = map(format_label, broadcast_column(probe_camid, "probe_camid", len(codes), "probe"))
            areas = parse_areas(probe_areas, "probe_areas", len(codes))
            views = list(map(View.from_image, camids, areas, strict=True))
            search_filter = self.parse_filter(camid, exclude_camid, since, until)
            calibrator = self._get_calibrator(matcher)
            return calibrator.compute_thresholds(codes, views, false_match_rate, search_filter, other_cameras)

    def check_rate_supported(
        self, rate: float, search_filter: SearchFilter, other_cameras: bool, matcher: Matcher | None = None
    ) -> None:
        """Raise if the entries that pass the filter show too few people to support `rate`. Hold a lock."""
        self._get_calibrator(matcher).check_rate(rate, search_filter, other_cameras)

    def _get_calibrator(self, matcher: Matcher | None = None) -> ThresholdCalibrator:
        earlier = self._calibrator
        if earlier and earlier.revision == self.store.revision:
            return earlier
        if matcher is None and self.has_model:
            matcher = earlier.matcher if earlier else None
            if matcher is None or matcher.encoders.model_id != self.model_id:
                matcher = self.read_matcher("cpu")
        self._calibrator = ThresholdCalibrator(self.store, matcher, earlier)
        return self._calibrator

    def save_threshold_calibration(self) -> None:
        """Keep a large gallery's calibration in it, so that a new process need not repeat the impostors' searches."""
        with self.store.lock_for_reading(), self.store.limit_caches():
            if len(self) < MIN_ENTRIES or self._get_calibrator().has_saved_calibration:
                return
        with self.store.lock_for_writing(), self.store.limit_caches():
            self._get_calibrator().save_calibration()

    def parse_filter(self, camid: object, exclude_camid: object, since: Any, until: Any) -> SearchFilter:
        """Return the filter for these options of `search`, or raise if the gallery cannot apply it. Hold a lock."""
        cameras = self._parse_cameras(camid), self._parse_cameras(exclude_camid)
        return SearchFilter(*cameras, *self._parse_period(since, until))

    def _parse_cameras(self, provided: object) -> tuple[str, ...]:
        """Return the camera names. Raise for one that no entry has, since a typo would silently change the results."""
        cameras: list[str] = []
        for text in parse_labels(provided):
            listed = "," in text and not self.store.has_entries(SearchFilter(cameras=(text,)))
            cameras += filter(None, map(str.strip, text.split(","))) if listed else [text]
        for camera in cameras:
            if not self.store.has_entries(SearchFilter(cameras=(camera,))) and len(self.store):
                known = sorted({entry.camid for entry in self.store.iterate_entries() if entry.camid is not None})
                cause = f"its cameras are {', '.join(known[:20])}" if known else "it does not know its cameras"
                raise InputError(f"Camera {camera} is not in this gallery: {cause}.")
        return tuple(cameras)

    def _parse_period(self, since: Time | None, until: Time | None) -> tuple[float | None, float | None]:
        first, last = to_timestamp(since), to_timestamp(until, period_end=True)
        if first is not None and last is not None and first > last:
            raise InputError(f"The period ends before it starts: since {since}, until {until}.")
        if (first, last) != (None, None) and not self.store.has_entries(SearchFilter(since=-1e15)) and len(self.store):
            raise InputError("This gallery does not know its entries' times. Index a manifest with a column time.")
        return first, last


def _is_same_recording(first: Entry, second: Entry) -> bool:
    """Trackers reuse ids in each video, so equal track names are one track only with further evidence."""
    if first.time is not None and second.time is not None:
        return abs(first.time - second.time) <= MAX_TRACK_GAP_SECONDS
    directory = os.path.dirname(first.key)  # noqa: PTH120
    return first.added == second.added or (bool(directory) and directory == os.path.dirname(second.key))  # noqa: PTH120


def check_recall(recall: float | None) -> float | None:
    """Validate `recall`, and return it, or None for an exact search, which a recall of 1 selects."""
    if recall is not None and not 0 < recall <= 1:
        raise InputError(f"recall must be above 0 and at most 1, as in 0.95, but is {recall}.")
    return None if recall is None or recall == 1 else float(recall)


def _parse_probe_labels(probe_count: int, camids: object, tracks: object, times: object) -> list[Sample]:
    """Return a sample for each probe, from one value of each label for all probes or one for each."""
    camid_column = broadcast_column(camids, "probe_camid", probe_count, "probe")
    track_column = broadcast_column(tracks, "tracks", probe_count, "probe")
    time_column = broadcast_column(times, "probe_time", probe_count, "probe")
    return [
        Sample("", None, format_label(camid), format_label(track), to_timestamp(time))
        for camid, track, time in zip(camid_column, track_column, time_column, strict=True)
    ]


def _check_probe_labels(probes: Sequence[Sample], other_cameras: bool, transit_times: bool) -> None:
    if (other_cameras or transit_times) and any(probe.camid is None for probe in probes):
        raise InputError("`other_cameras` and `transit_times` need a `probe_camid` for each probe.")
    if transit_times and any(probe.time is None for probe in probes):
        raise InputError("`transit_times` needs a `probe_time` for each probe.")


def _summarise_track(samples: Sequence[Sample]) -> Sample:
    """Return the track's first sample, at the midpoint of its times."""
    times = [sample.time for sample in samples if sample.time is not None]
    return replace(samples[0], time=(min(times) + max(times)) / 2 if times else None)
