"""The boxes of people in a tracker's output, in pixels and in the video's frame numbers."""

import logging
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmae_reid.errors import InputError, format_option
from cmae_reid.video.box_rows import COLUMN_NAMES, UNKNOWN, BoxRow
from cmae_reid.video.box_text_files import has_supervision_header, parse_text_file
from cmae_reid.video.ultralytics_labels import parse_label_directory

log = logging.getLogger(__name__)

BOX_FORMATS = ("ltwh", "ltrb", "cxcywh", "yolo")
MAX_BOXES_PER_FRAME = 10_000
MIN_VISIBILITY = 0.25
PERSON_NAMES = {"person", "people", "pedestrian", "human"}
COCO_PERSON_CLASS, ONE_BASED_PERSON_CLASS = 0, 1
COCO_LARGE_VEHICLE_CLASSES = (5, 7)  # A bus and a truck. Counted from 1, they would be an aeroplane and a train.
MOT_PERSON_CLASSES = (1, 7)  # A pedestrian, and a static person.
MIN_PERSON_ASPECT_RATIO = 1.4  # Median height over width. It is about 2.5 for pedestrians, and under 1 for vehicles.
BOXMOT_COLUMN_COUNT = 9
# The columns of the table of boxes. TRACK is an index into the ids, which a float cannot hold. HAS_PERSON_NAME is 1 or
# 0 if the class has a name.
FRAME, TRACK, CONFIDENCE, CLASS, VISIBILITY, HAS_PERSON_NAME, COLUMN_COUNT = 0, 1, 6, 7, 8, 9, 10
COORDINATES = slice(2, 6)


@dataclass(frozen=True)
class Boxes:
    """The boxes of people, sorted by frame.

    Attributes:
        frames: (boxes,) positions in the video, counted from 1.
        tracks: (boxes,) the tracker's ids, as uint64.
        corners: (boxes, 4) left, top, right and bottom in pixels, which may lie outside the frame.
        confidences: (boxes,) positive.
    """

    frames: np.ndarray
    tracks: np.ndarray
    corners: np.ndarray
    confidences: np.ndarray


@dataclass(frozen=True)
class BoxOptions:
    """The options of `crop` that say how to interpret a box file. None is inferred from the file."""

    box_format: str | None = None
    first_frame: int | None = None
    stride: int = 1
    stride_offset: int = 0
    person_classes: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.box_format not in (None, *BOX_FORMATS):
            raise InputError(
                f"{format_option('box_format')} is {self.box_format!r}. It must be one of: {', '.join(BOX_FORMATS)}."
            )
        if self.stride < 1 or (self.first_frame or 0) < 0:
            raise InputError(
                f"{format_option('stride')} must be at least 1, and {format_option('first_frame')} at least 0."
            )
        if not 0 <= self.stride_offset < self.stride:
            raise InputError(
                f"{format_option('stride_offset')} is {self.stride_offset}. It must be from 0 to "
                f"{format_option('stride')} minus 1."
            )


def read_boxes(
    path: Path,
    frame_size: tuple[int, int],
    options: BoxOptions = BoxOptions(),
    file_numbers: Sequence[int] = (),
    video_name: str = "",
) -> Boxes:
    """Return the boxes of tracked, visible people.

    Args:
        path: A text file, in MOTChallenge's order of columns or with a header that names them. Or a
            directory of Ultralytics label files, one for each frame.
        frame_size: The video's (width, height).
        file_numbers: For a directory of frames, the number in each file's name.
        video_name: Selects the label files, where a directory has those of several videos.
    """
    if path.is_dir():
        table, track_ids, _ = _create_table(parse_label_directory(path, video_name))
        declared_format: str | None = "yolo"
    else:
        table, track_ids, declared_format = _create_table(parse_text_file(path, options.box_format is not None))
    if not len(table):
        raise InputError(f"{path} has no boxes. Each line must start with {COLUMN_NAMES}.")
    table[:, FRAME] = _convert_frame_numbers(table[:, FRAME], path, options, file_numbers)
    table = _select_tracked_boxes(table, path)

    box_format = options.box_format or declared_format or _infer_format(table[:, COORDINATES], frame_size, path)
    if box_format != "yolo" and table[:, COORDINATES].max() <= 1:
        raise InputError(
            f"The coordinates in {path} are fractions of the frame, which only {format_option('box_format', 'yolo')} "
            "takes."
        )
    table[:, COORDINATES] = _convert_to_corners(table[:, COORDINATES], box_format, frame_size)
    table = np.unique(_select_people(table, path, options.person_classes)[:, :HAS_PERSON_NAME], axis=0)
    _check_frames(table, track_ids, path)

    corners = table[:, COORDINATES]
    if box_format == "ltwh" and _has_one_based_pixels(corners, frame_size, path):
        corners -= 1
    confidences = np.where(table[:, CONFIDENCE] > 0, table[:, CONFIDENCE], 1)  # Trackers that have none write -1.
    confidences *= np.where(table[:, VISIBILITY] > 0, table[:, VISIBILITY], 1)
    frames, tracks = table[:, [FRAME, TRACK]].astype(np.int64).T
    return Boxes(frames, track_ids[tracks], corners.round().astype(np.int64), confidences)


def _create_table(rows: Iterable[BoxRow]) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Return the table of boxes, the id of each value of its column TRACK, and the declared format."""
    values, indices, box_format = array("d"), dict[int, int](), None
    for row in rows:
        track = UNKNOWN if row.track == UNKNOWN else indices.setdefault(row.track, len(indices))
        has_person_name = row.class_name.lower() in PERSON_NAMES if row.class_name else UNKNOWN
        values.extend((row.frame, track, *row.coordinates, row.confidence, row.class_id, row.visibility))
        values.extend((has_person_name, row.column_count))
        box_format = row.box_format
    return np.frombuffer(values).reshape(-1, COLUMN_COUNT + 1), np.array(list(indices), np.uint64), box_format


def _convert_frame_numbers(
    numbers: np.ndarray, path: Path, options: BoxOptions, file_numbers: Sequence[int]
) -> np.ndarray:
    """Return each box's position in the video, counted from 1."""
    first_frame, lowest = options.first_frame, int(numbers.min())
    if first_frame is None and options.stride == 1 and file_numbers and np.isin(numbers, file_numbers).all():
        if path.is_dir() or numbers.max() > len(file_numbers):
            return np.searchsorted(file_numbers, numbers) + 1
        if file_numbers[0] > 1:
            raise InputError(
                f"Frame {lowest} of {path} may be the file with that number, or a position among files that start at "
                f"{file_numbers[0]:06}. Give {format_option('first_frame', file_numbers[0])} or "
                f"{format_option('first_frame', 1)}."
            )
    if first_frame is None:
        first_frame = min(lowest, 1)
        if lowest > 1 and path.is_file() and has_supervision_header(path):  # Its scripts use `enumerate`.
            first_frame = 0
        if first_frame == 0:
            log.info(f"The frames of {path} are counted from 0.")
    if lowest < first_frame:
        raise InputError(f"{path} has the frame {lowest}, which is before {format_option('first_frame', first_frame)}.")
    return (numbers - first_frame) * options.stride + options.stride_offset + 1


def _select_tracked_boxes(table: np.ndarray, path: Path) -> np.ndarray:
    """Return the rows that have an id and are not marked to be ignored."""
    if table[:, TRACK].max() < 0:
        raise InputError(f"Every id in {path} is -1 or absent, so these are detections. Give a tracker's output.")
    is_ignored = (table[:, CONFIDENCE] == 0) & table[:, CONFIDENCE].any()
    table = table[(table[:, TRACK] >= 0) & ~is_ignored]
    if not len(table):
        raise InputError(f"Every tracked box in {path} has a confidence of 0, which marks it as one to ignore.")
    return table


def _select_people(table: np.ndarray, path: Path, person_classes: Sequence[int]) -> np.ndarray:
    """Return the rows of visible people. The table's coordinates are corners."""
    classes, visibilities, has_person_name = table[:, CLASS], table[:, VISIBILITY], table[:, HAS_PERSON_NAME]
    is_ground_truth = COCO_PERSON_CLASS not in classes and (table[:, CONFIDENCE] == 1).all()
    if not (is_ground_truth and 0 < visibilities.max() <= 1):
        visibilities[:] = UNKNOWN  # BoxMOT has a detection's index in that column.

    if person_classes:
        is_person = np.isin(classes, person_classes)
    else:
        is_person = np.isin(classes, [UNKNOWN, *_infer_person_classes(table, path, is_ground_truth)])
        is_person = np.where(has_person_name == UNKNOWN, is_person, has_person_name == 1)
    is_kept = is_person & ~((visibilities >= 0) & (visibilities < MIN_VISIBILITY))
    if not is_kept.any():
        found = ", ".join(f"{class_id:.0f}" for class_id in np.unique(classes)[:10])
        raise InputError(
            f"{path} has no visible person. Its classes are {found}. If one of them is people, give "
            f"{format_option('person_classes', flag='--person-class')}."
        )
    if not is_kept.all():
        log.info(f"{np.count_nonzero(~is_kept):,} boxes are of other classes or of hidden people, and are skipped.")
    return table[is_kept]


def _infer_person_classes(table: np.ndarray, path: Path, is_ground_truth: bool) -> Sequence[int]:
    """Return COCO's class 0, unless the file numbers its classes from 1. In COCO's numbering, class 1 is a bicycle."""
    classes, corners = table[:, CLASS], table[:, COORDINATES]
    candidates = MOT_PERSON_CLASSES if is_ground_truth else [ONE_BASED_PERSON_CLASS]
    if path.is_dir() or COCO_PERSON_CLASS in classes or not (is_candidate := np.isin(classes, candidates)).any():
        return [COCO_PERSON_CLASS]
    widths, heights = (corners[is_candidate, 2:] - corners[is_candidate, :2]).T
    is_upright = np.median(heights - MIN_PERSON_ASPECT_RATIO * widths) >= 0
    # BoxMOT 25 writes COCO's classes and fractional pixels. Releases that add 1 to the class write whole pixels.
    is_from_boxmot = (table[:, COLUMN_COUNT] == BOXMOT_COLUMN_COUNT).all() and (corners % 1).any()
    has_coco_classes = is_from_boxmot or np.isin(classes, COCO_LARGE_VEHICLE_CLASSES).any()
    return candidates if is_upright and (is_ground_truth or not has_coco_classes) else [COCO_PERSON_CLASS]


def _check_frames(sorted_table: np.ndarray, track_ids: np.ndarray, path: Path) -> None:
    repeated = np.flatnonzero((sorted_table[1:, :2] == sorted_table[:-1, :2]).all(axis=1))
    if len(repeated):
        frame, track = sorted_table[repeated[0], :2].astype(int)
        raise InputError(
            f"{path} has two boxes for id {track_ids[track]} in frame {frame}. Give one video's boxes only."
        )
    if np.unique(sorted_table[:, FRAME], return_counts=True)[1].max() > MAX_BOXES_PER_FRAME:
        raise InputError(f"{path} has more than {MAX_BOXES_PER_FRAME:,} boxes in one frame. Check its columns.")


def _infer_format(coordinates: np.ndarray, frame_size: tuple[int, int], path: Path) -> str:
    """Return MOTChallenge's "ltwh", or raise if the (boxes, 4) coordinates are more plausible in another format."""
    origins, sizes = coordinates[:, :2], coordinates[:, 2:]
    if sizes.max() <= 1:
        raise InputError(
            f"No box in {path} is larger than one pixel. For fractions of the frame, give "
            f"{format_option('box_format', 'yolo')}."
        )
    if (sizes > origins).all():
        mostly_overflow = (origins + sizes > np.multiply(frame_size, 1.1)).any(axis=1).mean() > 0.5
        sizes_follow_origins = (sizes - origins).std(axis=0).sum() < 0.5 * sizes.std(axis=0).sum()
        if mostly_overflow or sizes_follow_origins:
            raise InputError(
                f"Columns 5 and 6 of {path} look like the right and bottom corner, not the width and height. Give "
                f"{format_option('box_format', 'ltrb')} if they are, or {format_option('box_format', 'ltwh')}."
            )
    return "ltwh"


def _convert_to_corners(coordinates: np.ndarray, box_format: str, frame_size: tuple[int, int]) -> np.ndarray:
    if box_format == "ltrb":
        return coordinates
    if box_format == "yolo":
        coordinates = coordinates * np.tile(frame_size, 2)
    origins, sizes = coordinates[:, :2], coordinates[:, 2:]
    if box_format != "ltwh":
        origins = origins - sizes / 2
    return np.hstack([origins, origins + sizes])


def _has_one_based_pixels(corners: np.ndarray, frame_size: tuple[int, int], path: Path) -> bool:
    """Return whether pixel coordinates start at 1, as in MOTChallenge's files, and not at 0, as in most trackers'.

    One-based files are recognised by their directory layout, or by boxes clipped to 1 and to `frame_size` + 1.
    """
    if path.parent.name == "gt" and (path.parent.parent / "seqinfo.ini").is_file():
        return True
    is_clipped = (corners[:, :2].min(axis=0) == 1) & (corners[:, 2:].max(axis=0) == np.add(frame_size, 1))
    return bool(is_clipped.any())
