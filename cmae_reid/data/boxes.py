"""Reading a tracker's boxes: a MOTChallenge text file, or a directory of Ultralytics label files."""

import csv
import logging
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmae_reid.data.labels import normalise_column_name
from cmae_reid.data.tables import read_text_lines
from cmae_reid.errors import InputError

log = logging.getLogger(__name__)

BOX_FORMATS = ("ltwh", "ltrb", "cxcywh", "yolo")
COLUMN_NAMES = "frame, id, left, top, width, height"
MAX_BOXES_PER_FRAME = 10_000
MIN_VISIBILITY = 0.25
COCO_PERSON_CLASS = 0
MOT_PERSON_CLASSES = (1, 7)  # A pedestrian, and a static person.
# The columns of the table that both readers produce. An unknown class or visibility is -1.
FRAME, TRACK, CONFIDENCE, CLASS, VISIBILITY = 0, 1, 6, 7, 8
COORDINATES = slice(2, 6)
_FRAME_HEADERS = ("frame", "fn")
_SIZE_HEADERS = (("w", "h"), ("width", "height"), ("bbwidth", "bbheight"), ("bboxw", "bboxh"))
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LABEL_FILE_STEM = re.compile(r"(.*?)_?(\d+)")


@dataclass(frozen=True)
class Boxes:
    """The boxes of people, sorted by frame.

    Attributes:
        frames: (boxes,) positions in the video, counted from 1.
        tracks: (boxes,) the tracker's ids.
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

    def __post_init__(self) -> None:
        if self.box_format not in (None, *BOX_FORMATS):
            raise InputError(f"--box-format is {self.box_format!r}. It must be one of: {', '.join(BOX_FORMATS)}.")
        if self.stride < 1 or (self.first_frame or 0) < 0:
            raise InputError("--stride must be at least 1, and --first-frame at least 0.")


def read_boxes(
    path: Path,
    frame_size: tuple[int, int],
    options: BoxOptions = BoxOptions(),
    file_numbers: Sequence[int] = (),
    video_name: str = "",
) -> Boxes:
    """Return the boxes of tracked, visible people.

    Args:
        path: A text file of frame, id, four coordinates, and optionally confidence, class and visibility. Or a
            directory of Ultralytics label files, one for each frame.
        frame_size: The video's (width, height).
        file_numbers: For a directory of frames, the number in each file's name.
        video_name: Selects the label files, where a directory has those of several videos.
    """
    is_ultralytics = path.is_dir()
    values = array("d")
    for row in _parse_label_directory(path, video_name) if is_ultralytics else _parse_text_file(path, options):
        values.extend(row)
    table = np.frombuffer(values).reshape(-1, VISIBILITY + 1)
    if not len(table):
        raise InputError(f"{path} has no boxes. Each line must start with {COLUMN_NAMES}.")
    table[:, FRAME] = _convert_frame_numbers(table[:, FRAME], path, options, file_numbers)
    table = np.unique(_select_people(table, path), axis=0)
    _check_frames(table, path)

    coordinates = table[:, COORDINATES]
    box_format = options.box_format or ("yolo" if is_ultralytics else _infer_format(coordinates, frame_size, path))
    corners = _convert_to_corners(coordinates, box_format, frame_size)
    if box_format == "ltwh" and _has_one_based_pixels(corners, frame_size, path):
        corners -= 1
    confidences = np.where(table[:, CONFIDENCE] > 0, table[:, CONFIDENCE], 1)  # Trackers that have none write -1.
    confidences *= np.where(table[:, VISIBILITY] > 0, table[:, VISIBILITY], 1)
    frames, tracks = table[:, [FRAME, TRACK]].astype(np.int64).T
    return Boxes(frames, tracks, corners.round().astype(np.int64), confidences)


def _split_cells(line: str) -> list[str]:
    """A spreadsheet that writes decimal commas separates by semicolons or tabs."""
    line = line.strip()[: csv.field_size_limit()]
    separator = next((mark for mark in ";\t," if mark in line), " ")
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    if separator == "," or not re.search(r"\d,\d", line):
        return cells
    # Beside a decimal comma, a point before three digits separates thousands.
    return [re.sub(r"(?<=\d)\.(?=\d{3}\b)", "", cell).replace(",", ".") for cell in cells]


def _check_header(cells: list[str], location: str, options: BoxOptions) -> None:
    """Columns are read by position, so a header that contradicts those positions is an error."""
    names = [normalise_column_name(cell) for cell in cells]
    if len(list(filter(None, names))) < 6:
        return  # A title.
    if not names[0].startswith(_FRAME_HEADERS) or not (options.box_format or tuple(names[4:6]) in _SIZE_HEADERS):
        raise InputError(
            f"{location}: the columns are {', '.join(cells[:6])}. They must be {COLUMN_NAMES}, "
            "unless --box-format names other coordinates."
        )


def _check_row(row: list[float], location: str) -> list[float]:
    if not all(math.isfinite(value) and abs(value) < 2**53 for value in row):
        raise InputError(f"{location}: a value is not a finite number. Correct or remove the line.")
    if row[FRAME] < 0 or not row[FRAME].is_integer() or not row[TRACK].is_integer():
        raise InputError(f"{location}: the frame and the id must be whole numbers. The columns are {COLUMN_NAMES}.")
    return row


def _parse_text_file(path: Path, options: BoxOptions) -> Iterator[list[float]]:
    for line_number, line in enumerate(read_text_lines(path), 1):
        cells, location = _split_cells(line), f"{path}, line {line_number}"
        if not any(cells) or line.startswith("#"):
            continue
        if not any(re.match(r"[-+]?\d[\d.e+-]*$", cell) for cell in cells[:2]):
            _check_header(cells, location, options)
            continue
        try:
            frame, track, left, top, width, height = map(float, cells[:6])
            confidence = float(cells[6]) if cells[6:7] not in ([], [""]) else 1.0
        except ValueError:
            found = line.strip()[:80]
            raise InputError(f"{location}: expected the numbers {COLUMN_NAMES}, but got {found!r}.") from None
        yield _check_row([frame, track, left, top, width, height, confidence, *_parse_class(cells[7:])], location)


def _parse_class(cells: list[str]) -> tuple[float, float]:
    """Return the class and the visibility from the cells after the confidence. MOT15 has world coordinates there."""
    values = [float(cell) if _NUMBER.fullmatch(cell) else -1.0 for cell in cells]
    class_id, visibility, world_z = [*values, -1.0, -1.0, -1.0][:3]
    return (class_id, visibility) if class_id.is_integer() and class_id >= 0 and world_z == -1 else (-1, -1)


def _parse_label_directory(directory: Path, video_name: str) -> Iterator[list[float]]:
    """Ultralytics writes VIDEO_FRAME.txt, with lines of class, centre, size, optionally confidence, and id."""
    files_by_video: dict[str, dict[Path, float]] = {}
    for path in directory.glob("*.txt"):
        if match := _LABEL_FILE_STEM.fullmatch(path.stem):
            files_by_video.setdefault(match[1], {})[path] = float(match[2])
    if len(files_by_video) == 1:
        (video_name,) = files_by_video
    if video_name not in files_by_video:
        raise InputError(f"{directory} has no label file named {video_name}_FRAME.txt. Check the path.")
    for path, frame in files_by_video[video_name].items():
        for line_number, line in enumerate(read_text_lines(path), 1):
            if not line.strip():
                continue
            location = f"{path}, line {line_number}"
            try:
                class_id, x, y, width, height, *trailing = map(float, line.split())
            except ValueError:
                raise InputError(f"{location}: expected the numbers class, x, y, width, height and id.") from None
            if len(trailing) > 2:
                raise InputError(f"{location} holds a mask or keypoints. Track with a detection model.")
            track = trailing.pop() if trailing and trailing[-1].is_integer() else -1.0
            confidence = trailing[0] if trailing else 1.0
            yield _check_row([frame, track, x, y, width, height, confidence, class_id, -1], location)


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
                f"{file_numbers[0]:06}. Give --first-frame {file_numbers[0]} or --first-frame 1."
            )
    if first_frame is None:
        first_frame = min(lowest, 1)
        if first_frame == 0:
            log.info(f"{path} has a frame 0, so its frames count from 0.")
    if lowest < first_frame:
        raise InputError(f"{path} has the frame {lowest}, which is before --first-frame {first_frame}.")
    # With vid_stride, Ultralytics processes the last frame of each stride, and other trackers the first.
    return (numbers - first_frame) * options.stride + (options.stride if path.is_dir() else 1)


def _select_people(table: np.ndarray, path: Path) -> np.ndarray:
    """Return the rows that are tracked, not marked to be ignored, of a person's class, and visible."""
    if table[:, TRACK].max() < 0:
        raise InputError(f"Every id in {path} is -1 or absent, so these are detections. Give a tracker's output.")
    is_ignored = (table[:, CONFIDENCE] == 0) & table[:, CONFIDENCE].any()
    table = table[(table[:, TRACK] >= 0) & ~is_ignored]
    if not len(table):
        raise InputError(f"Every tracked box in {path} has a confidence of 0, which marks it as one to ignore.")

    classes, visibilities = table[:, CLASS], table[:, VISIBILITY]
    has_mot_classes = not path.is_dir() and COCO_PERSON_CLASS not in classes
    is_person = np.isin(classes, [-1, *(MOT_PERSON_CLASSES if has_mot_classes else [COCO_PERSON_CLASS])])
    is_ground_truth = has_mot_classes and (table[:, CONFIDENCE] == 1).all() and 0 < visibilities.max() <= 1
    if not is_ground_truth:
        visibilities[:] = -1  # BoxMOT has a detection's index in that column.
    is_kept = is_person & ~((visibilities >= 0) & (visibilities < MIN_VISIBILITY))
    if not is_kept.any():
        raise InputError(f"{path} has no visible person: class 0, or MOTChallenge's class 1 or 7.")
    if not is_kept.all():
        log.info(f"{np.count_nonzero(~is_kept):,} boxes are of other classes or of hidden people, and are skipped.")
    return table[is_kept]


def _check_frames(sorted_table: np.ndarray, path: Path) -> None:
    repeated = np.flatnonzero((sorted_table[1:, :2] == sorted_table[:-1, :2]).all(axis=1))
    if len(repeated):
        frame, track = sorted_table[repeated[0], :2].astype(int)
        raise InputError(f"{path} has two boxes for id {track} in frame {frame}. Give the boxes of one video only.")
    if np.unique(sorted_table[:, FRAME], return_counts=True)[1].max() > MAX_BOXES_PER_FRAME:
        raise InputError(f"{path} has more than {MAX_BOXES_PER_FRAME:,} boxes in one frame. Check its columns.")


def _infer_format(coordinates: np.ndarray, frame_size: tuple[int, int], path: Path) -> str:
    """Return MOTChallenge's "ltwh", or raise if the (boxes, 4) coordinates are more plausible in another format."""
    origins, sizes = coordinates[:, :2], coordinates[:, 2:]
    if sizes.max() <= 1:
        raise InputError(
            f"No box in {path} is larger than one pixel. For fractions of the frame, give --box-format yolo."
        )
    if (sizes > origins).all():
        mostly_overflow = (origins + sizes > np.multiply(frame_size, 1.1)).any(axis=1).mean() > 0.5
        sizes_follow_origins = (sizes - origins).std(axis=0).sum() < 0.5 * sizes.std(axis=0).sum()
        if mostly_overflow or sizes_follow_origins:
            raise InputError(
                f"Columns 5 and 6 of {path} look like the right and bottom corner, not the width and height. "
                "Give --box-format ltrb if they are, or --box-format ltwh."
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
    """MOTChallenge's own files count pixels from 1, and most trackers' files from 0.

    The first are recognised by their directory layout, or by boxes that were clipped to 1 and to the frame's size + 1.
    """
    if path.parent.name == "gt" and (path.parent.parent / "seqinfo.ini").is_file():
        return True
    is_clipped = (corners[:, :2].min(axis=0) == 1) & (corners[:, 2:].max(axis=0) == np.add(frame_size, 1))
    return bool(is_clipped.any())
