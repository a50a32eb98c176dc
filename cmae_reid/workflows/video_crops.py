"""Tracking and cropping the videos that an output directory does not have yet, here or on a Dask cluster."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from cmae_reid.data.images import read_crop
from cmae_reid.data.samples import Sample
from cmae_reid.data.times import format_time
from cmae_reid.errors import ImageError, InputError, format_option
from cmae_reid.parallel import map_batches
from cmae_reid.serialization.atomic_write import (
    StrPath,
    create_private_directories,
    replace_atomically,
    sync_directory_tree,
    translate_write_errors,
)
from cmae_reid.video.box_table import format_crop_name
from cmae_reid.video.decoding import CorruptVideoError, open_video
from cmae_reid.video.extra import require_video_extra
from cmae_reid.video.extraction import ExtractionJob, extract_tracks, read_first_frame
from cmae_reid.video.inputs import VideoInput
from cmae_reid.video.store import VideoFiles, VideoRecord, VideoStore, compute_digest, compute_fingerprint
from cmae_reid.video.tracked_video import TrackedVideo

if TYPE_CHECKING:
    from cmae_reid.video.detection import Detector

log = logging.getLogger(__name__)

NO_READABLE_VIDEO_MESSAGE = "None of the videos could be read."


@dataclass(frozen=True)
class _PendingVideo:
    """A video that must be decoded. `settings` is the digest of what determines its tracks."""

    record: VideoRecord
    files: VideoFiles
    job: ExtractionJob
    settings: str


def check_videos(videos: Sequence[VideoInput], directory: Path | None) -> None:
    """Raise an `InputError` if tracking is not installed, or if no video opens and `directory` has no earlier ones."""
    if any(video.boxes is None for video in videos):
        require_video_extra("Tracking")
    if directory and VideoStore(directory).registry.videos:
        return
    failures = []
    for video in videos:
        try:
            open_video(video.path, video.fps)
            return
        except (CorruptVideoError, ImageError) as error:
            failures.append(error)
    raise InputError(f"{NO_READABLE_VIDEO_MESSAGE} {failures[0]}")


def crop_videos(
    videos: Sequence[VideoInput],
    directory: Path,
    detector: StrPath | None,
    stride: int,
    scheduler: str | None,
    device: str,
) -> tuple[list[Sample], list[str]]:
    """Return the crops of `videos`, which are kept in `directory`, and a message for each damaged video."""
    store, failures = VideoStore(directory), list[str]()

    # 1. Register the videos, and find those whose tracks are missing or out of date.
    records, pending = list[VideoRecord](), []
    for video in videos:
        try:
            record = _register_video(store, video, records)
        except (CorruptVideoError, ImageError) as error:
            failures.append(str(error))
            log.warning(error)
            # Its earlier tracks stay, so that a read error deletes none of the marks and columns that name them.
            records += [record for record in store.registry.videos if _has_tracks(store, record, video.path)][-1:]
            continue
        if record is None:
            log.info(f"{video.path} is skipped, because its tracks were erased or have expired.")
            continue
        records.append(record)
        files, job = store.get_files(record), ExtractionJob(replace(video, name=record.name), stride)
        box_source = compute_fingerprint(video.boxes) if video.boxes else (str(detector), stride)
        settings = compute_digest(record.fingerprint, record.camid, video.fps, box_source)
        if (tracked := files.read_tracks()) is None:
            pending.append(_PendingVideo(record, files, job, settings))
        elif tracked.settings != settings or not _has_all_crops(files, tracked):
            pending.append(_PendingVideo(record, files, replace(job, masks=tracked.masks), settings))
    if failures and not records:
        raise InputError(NO_READABLE_VIDEO_MESSAGE)

    # 2. Track and crop them. Each is saved as soon as it is complete.
    loaded_detector = None
    if any(video.job.video.boxes is None for video in pending):
        from cmae_reid.video.detection import load_detector  # It imports OpenVINO.

        loaded_detector = load_detector(detector, device)
    store.save()
    for pending_video, tracked in zip(pending, _extract_videos(pending, loaded_detector, scheduler), strict=True):
        _save_tracks(store, pending_video, tracked)

    # 3. List the crops.
    samples: list[Sample] = []
    for record in records:
        files = store.get_files(record)
        tracked = TrackedVideo.read(files.tracks_path)
        samples += _create_samples(record, files, tracked)
        log.info(_describe_video(record, tracked))
        for problem in tracked.problems:
            log.warning(problem)
        failures += tracked.problems
    if untimed := [record.name for record in records if record.start_time is None]:
        log.warning(
            f"{len(untimed):,} video(s), such as {untimed[0]}, have no start time, so their tracks are in no visit. "
            f"Give {format_option('start')}, or a CSV file with the columns video, camera and start."
        )
    return samples, failures


def _register_video(store: VideoStore, video: VideoInput, claimed: list[VideoRecord]) -> VideoRecord | None:
    """Return the video's updated or new record, which is none of `claimed`. Return None if the video was erased."""
    try:
        fingerprint = compute_fingerprint(video.path)
    except OSError as error:
        raise CorruptVideoError(f"Cannot read {video.path}: {error.strerror}.") from None
    opened = open_video(video.path, video.fps)
    first_frame = read_first_frame(opened, video.path)
    start_time = opened.creation_time if video.start_time is None else video.start_time
    if start_time is not None and first_frame.seconds is None:
        raise InputError(f"The frames of {video.path} have no timestamps, so its start needs the column fps.")
    recording_id = compute_digest(str(video.path), xxhash.xxh3_64_hexdigest(first_frame.read().tobytes()))
    assert video.camid
    new = VideoRecord(
        name=video.name, path=str(video.path), camid=video.camid, fingerprint=fingerprint, recording_id=recording_id
    )
    if (record := _find_record(store, new, claimed)) is None:
        if {fingerprint, recording_id} & set(store.registry.erased_ids):
            return None
        store.add_record(record := new)
    if record.camid != new.camid:
        record.camid, record.suffix = new.camid, None
    record.path, record.fingerprint, record.recording_id = new.path, fingerprint, recording_id
    record.start_time, record.fps = start_time, video.fps
    return record


def _find_record(store: VideoStore, new: VideoRecord, claimed: list[VideoRecord]) -> VideoRecord | None:
    """Return the record of the same recording, which may have grown or moved. A copy on another camera is new."""
    matches = [record for record in store.registry.videos if record.recording_id == new.recording_id]
    for record in store.registry.videos:
        if record.fingerprint == new.fingerprint and (record.camid == new.camid or not Path(record.path).exists()):
            matches.append(record)
    return next((record for record in matches if record not in claimed), None)


def _has_tracks(store: VideoStore, record: VideoRecord, path: Path) -> bool:
    tracked = store.get_files(record).read_tracks() if record.path == str(path) else None
    return bool(tracked and tracked.settings)


def _has_all_crops(files: VideoFiles, tracked: TrackedVideo) -> bool:
    crop_boxes = tracked.boxes[tracked.boxes["has_crop"]]
    return all((files.crop_directory / format_crop_name(box)).exists() for box in crop_boxes)


def _extract_videos(
    pending: list[_PendingVideo], detector: Detector | None, scheduler: str | None
) -> Iterator[TrackedVideo]:
    """Yield the tracks of each video, once its crops are in its directory."""
    if scheduler is None or not pending:
        for video in pending:
            with translate_write_errors(video.files.state_directory):
                create_private_directories(video.files.crop_directory)
                create_private_directories(video.files.resume_directory)
                log_path = video.files.resume_directory / f"{video.settings}.jsonl"
                yield extract_tracks(video.job, detector, log_path, video.files.crop_directory)
        return
    jobs = [video.job for video in pending]
    results = map_batches(partial(_extract_on_worker, detector), jobs, "Videos", scheduler, batch_size=1)
    for video, (tracked, crops) in zip(pending, results, strict=True):
        for name, content in crops.items():
            with replace_atomically(video.files.crop_directory / name) as partial_path:
                partial_path.write_bytes(content)
        yield tracked


def _extract_on_worker(
    detector: Detector | None, jobs: Sequence[ExtractionJob]
) -> tuple[TrackedVideo, dict[str, bytes]]:
    """Return the tracks of one video and its crops' files. A worker needs no access to the output directory."""
    (job,) = jobs
    if job.video.boxes is None:
        require_video_extra("Tracking on a Dask worker")
    with tempfile.TemporaryDirectory() as name:
        tracked = extract_tracks(job, detector, Path(name, "detections.jsonl"), Path(name))
        return tracked, {path.name: path.read_bytes() for path in Path(name).glob("*.png")}


def _save_tracks(store: VideoStore, video: _PendingVideo, tracked: TrackedVideo) -> None:
    """Save `tracked` with its suffix. That is a new one if an earlier run gave any of its names to another track."""
    record, previous = video.record, video.files.read_tracks()
    previous_tracks = previous.list_tracks() if previous else {}
    is_consistent = all(
        np.array_equal(
            track[["frame", "corners"]][0], previous_tracks[f"{name}{record.suffix}"][["frame", "corners"]][0]
        )
        for name, track in tracked.list_tracks().items()
        if f"{name}{record.suffix}" in previous_tracks
    )
    if record.suffix is None or not is_consistent:
        record.suffix = store.allocate_suffix(record.camid)
        store.save()
    names = [name + record.suffix for name in tracked.names]
    with translate_write_errors(video.files.tracks_path):
        sync_directory_tree(video.files.state_directory)  # The crops must be on disk before the file that lists them.
    video.files.write_tracks(replace(tracked, names=names, settings=video.settings))


def _create_samples(record: VideoRecord, files: VideoFiles, tracked: TrackedVideo) -> Iterator[Sample]:
    def get_time(box: np.void) -> float | None:
        return None if record.start_time is None else round(record.start_time + float(box["seconds"]), 3)

    for name, track in tracked.list_tracks().items():
        for box in track[track["has_crop"]]:
            yield Sample(
                str(files.crop_directory / format_crop_name(box)),
                camid=record.camid,
                track=name,
                time=get_time(box),
                reader=read_crop,
                start_time=get_time(track[0]),
                end_time=get_time(track[-1]),
                frame_span=(record.name, int(track["frame"][0]), int(track["frame"][-1])),
            )


def _describe_video(record: VideoRecord, tracked: TrackedVideo) -> str:
    start = "" if record.start_time is None else f", from {format_time(record.start_time)}"
    static = f" {tracked.static_count:,} more never moved, and were dropped." if tracked.static_count else ""
    return f"{record.name}: camera {record.camid}{start}, {len(tracked.names):,} tracks.{static}"
