"""The `crop` command: from a video and a tracker's boxes to a few crops of each track, and a manifest of them."""

import csv
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np
from PIL import Image

from cmae_reid.data.images import is_blank
from cmae_reid.data.manifest import CROP_COLUMNS, CROP_SPAN_COLUMNS, MANIFEST_NAME
from cmae_reid.data.tables import read_text_lines
from cmae_reid.data.times import format_time, parse_time
from cmae_reid.errors import ImageError, InputError, format_option
from cmae_reid.progress import track_progress
from cmae_reid.serialization.atomic_write import StrPath, check_output_path, lock_file, stage_files, sync_directory_tree
from cmae_reid.serialization.directory_transaction import recover_transactions
from cmae_reid.video.box_selection import (
    MAX_TRACK_GAP_SECONDS,
    compute_frame_spans,
    compute_qualities,
    select_boxes,
    split_reused_ids,
)
from cmae_reid.video.boxes import Boxes, BoxOptions, read_boxes
from cmae_reid.video.decoding import CorruptVideoError, Frame, open_video

log = logging.getLogger(__name__)

PER_TRACK = 8
_CAMERA_NAME = re.compile(r"\w([\w .-]{0,98}\w)?")  # It is a directory name, and must not start a formula.

ManifestRows = list[dict[str, str]]


@dataclass(frozen=True)
class CropResult:
    """The result of `crop`.

    Attributes:
        manifest: The file that lists the crops, for `fit`, `index` and `search`.
        crops: The number of crops that were written.
        tracks: The number of tracks that they are from.
        problems: Errors in the video. The crops from its intact part were written regardless.
    """

    manifest: Path
    crops: int
    tracks: int
    problems: list[str]


@dataclass(frozen=True, order=True)
class _Crop:
    track: int
    frame: int

    @property
    def file_name(self) -> str:
        return f"{self.frame:06}.png"


@dataclass(frozen=True)
class _Timeline:
    """The `start_time` of a video, each frame's offset from it in seconds, and each track's first and last frame."""

    video_path: Path
    start_time: float | None
    frame_seconds: Sequence[float | None]
    frame_spans: dict[int, tuple[int, int]]

    def format_frame_time(self, frame_number: int) -> str:
        seconds = self.frame_seconds[frame_number - 1]
        return "" if self.start_time is None or seconds is None else format_time(self.start_time + seconds)


def crop(
    video: StrPath,
    boxes: StrPath,
    out: StrPath,
    *,
    camera: str | None = None,
    start: str | None = None,
    fps: float | None = None,
    per_track: int = PER_TRACK,
    box_format: str | None = None,
    first_frame: int | None = None,
    stride: int = 1,
    stride_offset: int = 0,
    person_classes: Sequence[int] = (),
) -> CropResult:
    """Write a few good, well-spread crops of each track as PNG files, and add them to `out`/manifest.csv.

    Either all of the output is written, or none of it.

    Args:
        video: A video, or a directory of its frames.
        boxes: A tracker's output: a MOTChallenge text file, a CSV file with a header, or a directory of
            Ultralytics label files.
        out: A directory, which several videos may share.
        camera: The camera's name. By default it is the video's.
        start: The date and time of the first frame. Without it, the crops have no times.
        fps: The frame rate of a directory of frames, or of a video whose own timestamps are wrong.
        per_track: The maximum number of crops of one track.
        box_format: What the four coordinates are: "ltwh", "ltrb", "cxcywh", or "yolo" for a normalised "cxcywh".
        first_frame: The number that `boxes` gives the video's first frame.
        stride: The tracker processed every `stride`-th frame, and numbered only those.
        stride_offset: The number of frames that the tracker skipped before the first that it processed.
        person_classes: The class ids of people. By default they are inferred from `boxes`.
    """
    video_path, manifest_path = Path(video).resolve(), Path(out) / MANIFEST_NAME
    camid, start_time = _get_camera_name(camera, video_path), None if start is None else parse_time(start)
    box_options = BoxOptions(box_format, first_frame, stride, stride_offset, person_classes)
    if per_track < 1 or not (fps is None or 1e-3 <= fps <= 1e6):
        raise InputError(f"{format_option('per_track')} and {format_option('fps')} must be positive.")
    if manifest_path.resolve().is_relative_to(video_path):
        raise InputError(
            f"{out} is inside {video}, where its crops would be read as frames. Choose another {format_option('out')}."
        )
    recover_transactions(Path(out))  # A killed run may have committed this video, which is then refused below.
    check_output_path(manifest_path, "a manifest written by `crop`", _has_crop_columns, [video, boxes])
    _read_manifest_rows(manifest_path, camid, video_path, camera is None)  # Detect a conflict before decoding.

    opened = open_video(Path(video), fps)
    if (first := next(opened.frames, None)) is None:
        raise InputError(f"{video} has no frame that can be decoded.")
    if start is not None and first.seconds is None:
        raise InputError(
            f"The frames in {video} have no timestamps, so {format_option('start')} needs {format_option('fps')}."
        )
    height, width = first.read().shape[:2]
    tracked = read_boxes(Path(boxes), (width, height), box_options, opened.file_numbers, video_path.stem)
    tracked, track_names = split_reused_ids(tracked, max(MAX_TRACK_GAP_SECONDS * opened.fps, stride))

    qualities = compute_qualities(tracked, width, height)
    if unusable_count := np.count_nonzero(qualities == 0):
        log.warning(
            f"{unusable_count:,} of {len(qualities):,} boxes are empty, or outside the frame of {width} × {height}, "
            "or hidden."
        )
    selected = select_boxes(tracked, qualities, per_track)

    with ExitStack() as manifest_lock, stage_files(Path(out)) as staging_directory:
        frames = chain([first], opened.frames)
        crops, frame_seconds, problems = _write_crops(frames, tracked, selected, staging_directory / camid)
        if not crops:
            raise InputError(" ".join([f"No box of {boxes} gave a crop. Are they from {video}?", *problems]))
        manifest_lock.enter_context(lock_file(manifest_path))
        columns, rows = _read_manifest_rows(manifest_path, camid, video_path, camera is None)
        track_names = _make_names_unique(track_names, Path(out) / camid, rows)
        for track in {crop.track for crop in crops}:
            (staging_directory / camid / str(track)).rename(staging_directory / camid / f"track_{track_names[track]}")
        timeline = _Timeline(video_path, start_time, frame_seconds, compute_frame_spans(tracked, len(frame_seconds)))
        rows += [_format_row(crop, camid, track_names[crop.track], timeline) for crop in sorted(crops)]
        _write_manifest(staging_directory / MANIFEST_NAME, columns, rows)
        sync_directory_tree(staging_directory)  # A power failure must not leave a manifest that lists empty files.

    track_count = len({crop.track for crop in crops})
    if empty_count := len(track_names) - track_count:
        log.warning(f"{empty_count:,} track(s) gave no crop: their boxes are blank, hidden or outside the video.")
    return CropResult(manifest_path, len(crops), track_count, problems)


def _get_camera_name(camera: str | None, video_path: Path) -> str:
    if camera is None:
        stem = video_path.parent.name if video_path.name == "img1" else video_path.stem  # As in MOTChallenge.
        return re.sub(r"[^\w-]+", "_", stem).strip("-")[:100] or "camera"
    if not _CAMERA_NAME.fullmatch(camera):
        raise InputError(
            f"{format_option('camera')} {camera!r} is not a valid directory name. Use letters and digits, with - _ . "
            "or spaces between."
        )
    return camera


def _write_crops(
    frames: Iterable[Frame], boxes: Boxes, selected: np.ndarray, directory: Path
) -> tuple[list[_Crop], list[float | None], list[str]]:
    """Write the `selected` boxes as `directory`/TRACK/FRAME.png in one pass.

    Returns:
        The crops, `Frame.seconds` of every decoded frame, and any errors.
    """
    indices_by_frame: dict[int, list[int]] = {}
    for index in selected.tolist():
        indices_by_frame.setdefault(int(boxes.frames[index]), []).append(index)

    crops, frame_seconds, problems, frame_number = [], [], [], 0
    with track_progress("Cropping", int(boxes.frames[-1])) as advance:
        try:
            for frame_number, frame in enumerate(frames, 1):
                frame_seconds.append(frame.seconds)
                try:
                    if indices := indices_by_frame.pop(frame_number, None):
                        crops += _write_frame_crops(frame, boxes, indices, directory)
                except ImageError as error:
                    problems.append(str(error))
                advance(1)
        except CorruptVideoError as error:
            problems.append(str(error))
    if late_count := np.count_nonzero(boxes.frames > frame_number):
        problems.append(
            f"{late_count:,} box(es) lie past the end: the last frame is {frame_number:,}, "
            f"and they continue to {boxes.frames[-1]:,}."
        )
    return crops, frame_seconds, problems


def _write_frame_crops(frame: Frame, boxes: Boxes, indices: list[int], directory: Path) -> list[_Crop]:
    pixels, crops = frame.read(), []
    for index in indices:
        left, top, right, bottom = boxes.corners[index].clip(0)
        image = np.ascontiguousarray(pixels[top:bottom, left:right])
        if image.size and not is_blank(image):
            crops.append(_Crop(int(boxes.tracks[index]), int(boxes.frames[index])))
            path = directory / str(crops[-1].track) / crops[-1].file_name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return crops


def _has_crop_columns(path: Path) -> bool:
    return set(CROP_COLUMNS) <= set(next(csv.reader(read_text_lines(path)), []))


def _read_manifest_rows(
    path: Path, camid: str, video_path: Path, is_default_camid: bool
) -> tuple[list[str], ManifestRows]:
    """Return the columns and the rows from earlier videos, with any columns that the user has added."""
    if not path.exists() or not path.stat().st_size:
        return CROP_COLUMNS + CROP_SPAN_COLUMNS, []
    table = csv.DictReader(read_text_lines(path))
    columns, rows = list(table.fieldnames or ()), list(table)
    if not set(CROP_COLUMNS) <= set(columns) or any(None in row for row in rows):
        raise InputError(
            f"{path} is not as `crop` writes it, so it cannot be added to. Choose another {format_option('out')}."
        )
    earlier_videos = {row["video"] for row in rows if row["camid"] == camid}
    if str(video_path) in earlier_videos:
        raise InputError(
            f"{path} has the crops of {video_path} already. Choose another {format_option('out')}, or delete that one."
        )
    if earlier_videos and is_default_camid:
        raise InputError(
            f"{video_path} and {min(earlier_videos)} would both be camera {camid}. Give {format_option('camera')}: "
            "that name if they are from one camera, or else another."
        )
    return columns + [column for column in CROP_SPAN_COLUMNS if column not in columns], rows


def _make_names_unique(names: Sequence[str], camera_directory: Path, rows: ManifestRows) -> list[str]:
    """A tracker restarts its ids in each video, so a camera's later videos get 7_2, 7_3 and so on."""
    used_names = {row["track"] for row in rows if row["camid"] == camera_directory.name}
    used_names.update(path.name.removeprefix("track_") for path in camera_directory.glob("track_*"))
    suffixes = ("" if number == 1 else f"_{number}" for number in count(1))
    suffix = next(suffix for suffix in suffixes if used_names.isdisjoint(name + suffix for name in names))
    return [name + suffix for name in names]


def _format_row(crop: _Crop, camid: str, track: str, timeline: _Timeline) -> dict[str, str]:
    first_frame, last_frame = timeline.frame_spans[crop.track]
    return {
        "path": f"{camid}/track_{track}/{crop.file_name}",
        "camid": camid,
        "track": track,
        "time": timeline.format_frame_time(crop.frame),
        "frame": str(crop.frame),
        "video": str(timeline.video_path),
        "start": timeline.format_frame_time(first_frame),
        "end": timeline.format_frame_time(last_frame),
        "first_frame": str(first_frame),
        "last_frame": str(last_frame),
    }


def _write_manifest(path: Path, columns: list[str], rows: ManifestRows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.DictWriter(file, columns)
        table.writeheader()
        table.writerows(rows)
