"""A tracker's text file: MOTChallenge's columns by position, or any columns by name, as supervision writes them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmae_reid.data.labels import normalise_column_name
from cmae_reid.data.tables import read_text_lines
from cmae_reid.errors import InputError, format_option
from cmae_reid.video.box_rows import COLUMN_NAMES, UNKNOWN, BoxRow, parse_track_id, validate_row

SUPERVISION_HEADER = ["xmin", "ymin", "xmax", "ymax", "classid", "confidence", "trackerid"]
# Normalised names, in order of preference.
_FRAME_NAMES = ("frame", "framenumber", "frameindex", "frameid", "frameidx", "framenum", "frameno", "fn")
_ID_NAMES = ("trackerid", "trackid", "track", "objectid", "id")
_COORDINATE_NAMES = {
    ("xmin", "ymin", "xmax", "ymax"): "ltrb",
    ("x1", "y1", "x2", "y2"): "ltrb",
    ("left", "top", "right", "bottom"): "ltrb",
    ("left", "top", "width", "height"): "ltwh",
    ("bbleft", "bbtop", "bbwidth", "bbheight"): "ltwh",
    ("xcenter", "ycenter", "width", "height"): "cxcywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("x", "y", "w", "h"): None,
    ("x", "y", "width", "height"): None,
}
_OPTIONAL_NAMES = (("confidence", "conf", "score"), ("classid", "cls", "class"), ("visibility", "vis"), ("z",))
_CLASS_NAME_NAMES = ("classname", "label", "name", "class")
_SIZE_NAMES = (("w", "h"), ("width", "height"), ("bbwidth", "bbheight"), ("bboxw", "bboxh"))
_REQUIRED_COUNT = 6
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # #VALUE! is a spreadsheet's error in the first cell.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class _Columns:
    """The index of each of MOTChallenge's ten columns in a line, or None, and what else a header declares."""

    indices: Sequence[int | None] = range(10)
    box_format: str | None = None
    class_name_index: int | None = None


def parse_text_file(path: Path, has_box_format: bool) -> Iterator[BoxRow]:
    """Yield the boxes. With `has_box_format`, a header need not have known names for the coordinates."""
    columns = _Columns()
    for line_number, line in enumerate(read_text_lines(path), 1):
        cells, location = _split_cells(line), f"{path}, line {line_number}"
        if not any(cells) or _COMMENT.match(line):
            continue
        if any(_NUMBER.fullmatch(_get_cell(cells, index)) for index in columns.indices[:2]):
            yield validate_row(_parse_row(cells, columns, location), location)
        elif len(list(filter(None, cells))) >= _REQUIRED_COUNT:  # A shorter line is a title.
            columns = _parse_header(cells, location, has_box_format)


def has_supervision_header(path: Path) -> bool:
    """Return whether the file starts with the header of supervision's `CSVSink`."""
    names = list(map(normalise_column_name, _split_cells(next(read_text_lines(path), ""))))
    return names[: len(SUPERVISION_HEADER)] == SUPERVISION_HEADER


def _split_cells(line: str) -> list[str]:
    """Split `line` into cells. A spreadsheet that writes decimal commas separates by semicolons or tabs."""
    line = line.strip()[: csv.field_size_limit()]
    # A text cell may hold another separator, so one that occurs between all the required columns is preferred.
    separator = max(";\t,", key=lambda mark: min(line.count(mark), _REQUIRED_COUNT - 1))
    separator = separator if separator in line else " "
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    if separator == "," or not re.search(r"\d,\d", line):
        return cells
    # Beside a decimal comma, a point before three digits separates thousands.
    return [re.sub(r"(?<=\d)\.(?=\d{3}\b)", "", cell).replace(",", ".") for cell in cells]


def _get_cell(cells: list[str], index: int | None) -> str:
    return cells[index] if index is not None and index < len(cells) else ""


def _find_column(names: list[str], synonyms: Sequence[str]) -> int | None:
    return next((names.index(synonym) for synonym in synonyms if synonym in names), None)


def _parse_header(cells: list[str], location: str, has_box_format: bool) -> _Columns:
    names = [normalise_column_name(cell) for cell in cells]
    frame_index, id_index = _find_column(names, _FRAME_NAMES), _find_column(names, _ID_NAMES)
    coordinate_names = next((group for group in _COORDINATE_NAMES if set(group) <= set(names)), None)
    if coordinate_names and frame_index is not None and id_index is not None:
        required = [frame_index, id_index, *map(names.index, coordinate_names)]
        optional = [_find_column(names, synonyms) for synonyms in _OPTIONAL_NAMES]
        if required == list(range(_REQUIRED_COUNT)):  # MOTChallenge's order also holds for columns of unknown name.
            optional = [
                default if index is None and default not in optional else index
                for default, index in enumerate(optional, _REQUIRED_COUNT)
            ]
        box_format = _COORDINATE_NAMES[coordinate_names]
        return _Columns([*required, *optional], box_format, _find_column(names, _CLASS_NAME_NAMES))
    if names[0].startswith(("frame", "fn")) and (has_box_format or tuple(names[4:6]) in _SIZE_NAMES):
        return _Columns()
    if coordinate_names and id_index is not None:
        raise InputError(
            f"{location}: no column is named frame. With supervision, write it with "
            "sink.append(detections, {'frame': frame_index})."
        )
    raise InputError(
        f"{location}: the columns are {', '.join(cells[:_REQUIRED_COUNT])}. They must be {COLUMN_NAMES}, unless "
        f"{format_option('box_format')} names other coordinates."
    )


def _parse_row(cells: list[str], columns: _Columns, location: str) -> BoxRow:
    frame_cell, id_cell, *coordinate_cells, confidence_cell, class_cell, visibility_cell, z_cell = (
        _get_cell(cells, index) for index in columns.indices
    )
    try:
        frame, *coordinates = map(float, (frame_cell, *coordinate_cells))
        confidence = float(confidence_cell or 1)
    except ValueError:
        found = ",".join(cells)[:80]
        raise InputError(f"{location}: expected the numbers {COLUMN_NAMES}, but got {found!r}.") from None
    class_id, visibility, world_z = (
        float(cell) if _NUMBER.fullmatch(cell) else UNKNOWN for cell in (class_cell, visibility_cell, z_cell)
    )
    if not (class_id.is_integer() and class_id >= 0 and world_z == UNKNOWN):  # MOT15 has world coordinates there.
        class_id = visibility = UNKNOWN
    class_name = _get_cell(cells, columns.class_name_index)
    return BoxRow(
        frame,
        parse_track_id(id_cell, location),
        coordinates,
        confidence,
        class_id,
        visibility,
        columns.box_format,
        "" if _NUMBER.fullmatch(class_name) else class_name,
        len(cells),
    )
