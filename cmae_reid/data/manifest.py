"""A CSV file that lists images, with their roles, people, cameras, tracks and times where those are known."""

import csv
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from cmae_reid.data.images import SUFFIXES, read_crop
from cmae_reid.data.labels import (
    FALLBACK_NAMES,
    LABEL_NAMES,
    check_tracks,
    find_columns,
    normalise_column_name,
    parse_label,
)
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.tables import MAX_HEADER_LINE, find_header, read_text_lines
from cmae_reid.data.times import parse_time
from cmae_reid.data.track_spans import SPAN_NAMES, find_unrelated_columns, merge_frame_spans, parse_span
from cmae_reid.errors import InputError

log = logging.getLogger(__name__)

MANIFEST_NAME = "manifest.csv"  # As `crop` names it.
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
COLUMNS = {"path": ("path",), "role": ("role",), **LABEL_NAMES, "date": ("date",), **SPAN_NAMES}
_VIDEO_OFFSET = re.compile(r"\d{1,7}\.\d{3}")  # What `crop` 0.3 wrote as the time without --start.
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_TIME_WITHOUT_COLONS = re.compile(r"\d\d?[-._h]\d\d(?![-.]\d{4})|(\d{4}|\d{6})$")
PATH_NAMES = COLUMNS["path"], FALLBACK_NAMES["path"]
CROP_COLUMNS = ["path", "camid", "track", "time", "frame", "video"]  # Every manifest from `crop` has these.
CROP_SPAN_COLUMNS = ["start", "end", "first_frame", "last_frame"]
ROLES = {"gallery": "gallery", "probe": "probe", "probes": "probe", "query": "probe", "train": "train"}


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's index in `lines`, its separator and its column names."""
    for path_names in PATH_NAMES:
        if header := find_header(lines, path_names):
            return header
    raise InputError(
        f"{path} has no header with the column path. Add one; the others are role, {', '.join(LABEL_NAMES)}."
    )


def _spans_image_rows(cell: str) -> bool:
    """Return whether a multi-line `cell` has an image suffix after its first line, a sign of an unclosed quote."""
    later_lines = cell.partition("\n")[2].lower()
    return any(suffix in later_lines for suffix in SUFFIXES)


def _has_unclosed_quote(cells: list[str], lines: list[str]) -> bool:
    """Return whether the cells that were parsed from `lines` include one that ran to the end of the file."""
    return any("\n" in cell for cell in cells) and "".join(lines).count('"') % 2 == 1


def _strip_cell(column: str, cell: str) -> str:
    """Return `cell` stripped. In any `column` but "path", line breaks become spaces."""
    return cell.strip() if column == "path" else " ".join(line.strip() for line in cell.strip().splitlines())


def _holds_file_names(lines: list[str], separator: str, header: list[str], column_index: int) -> bool:
    """Return whether a column called "name" names the images, and not their people."""
    if normalise_column_name(header[column_index]) != "name":
        return False
    rows = csv.reader(
        (line[: csv.field_size_limit() // MAX_HEADER_LINE] for line in lines[:MAX_HEADER_LINE]), delimiter=separator
    )
    return any(row[column_index].strip().lower().endswith(SUFFIXES) for row in rows if len(row) > column_index)


def _read_records(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Return each non-empty row below the header, as its line number and its cells of `COLUMNS`."""
    lines = [line.removesuffix("\n") + "\n" for line in read_text_lines(path)]
    header_index, separator, header = _find_header(path, lines)
    columns = find_columns(header, COLUMNS, path)
    if "pid" in columns and _holds_file_names(lines[header_index + 1 :], separator, header, columns["pid"]):
        del columns["pid"]
    records = list(_parse_rows(path, lines, (header_index, separator, header), columns))
    span_cells = {name: [record[name] for _, record in records] for name in columns if name in SPAN_NAMES}
    for name in find_unrelated_columns(span_cells):
        del columns[name]
        for _, record in records:
            del record[name]
    used = {"", *(header[index].strip() for index in columns.values())}
    if unused := [name.strip() for name in header if name.strip() not in used]:
        log.warning(f"Unused columns of {path}: {', '.join(unused)}. Labels are read from {', '.join(LABEL_NAMES)}.")
    return records


def _parse_rows(
    path: Path, lines: list[str], found_header: tuple[int, str, list[str]], columns: dict[str, int]
) -> Iterator[tuple[int, dict[str, str]]]:
    header_index, separator, header = found_header
    rows = csv.reader(lines[header_index + 1 :], delimiter=separator, skipinitialspace=True)
    is_from_crop = set(CROP_COLUMNS) <= set(header)
    while True:
        line = header_index + rows.line_num + 2
        unclosed = f"{path}, line {line}: a quote is not closed. Close it or remove it."
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:  # An unclosed quote made the cell exceed the field size limit.
            raise InputError(unclosed) from None
        record = {name: cells[position] if position < len(cells) else "" for name, position in columns.items()}
        if any(map(_spans_image_rows, cells)) or _has_unclosed_quote(
            cells, lines[line - 1 : header_index + rows.line_num + 1]
        ):
            raise InputError(unclosed)
        if is_from_crop and _VIDEO_OFFSET.fullmatch(record["time"]):
            record["time"] = ""
        if "".join(cells[len(header) :]).strip():
            raise InputError(f"{path}, line {line}: more values than columns. Quote those with {separator!r}.")
        if "".join(cells).strip() and normalise_column_name(record["path"]) != normalise_column_name(
            header[columns["path"]]
        ):  # Joined files repeat the header.
            yield line, _add_date({name: _strip_cell(name, cell) for name, cell in record.items()})


def _add_date(record: dict[str, str]) -> dict[str, str]:
    """Prefix the column `date` to each time of day in `record`. Without a time, the date is the time."""
    if date := parse_label(record.get("date", "")):
        for name in ("time", "start", "end"):
            if _TIME_OF_DAY.match(record.get(name, "")):
                record[name] = f"{date} {record[name]}"
        if _TIME_WITHOUT_COLONS.match(record.get("time", "")):
            record["time"] = f"{date} {record['time']}"
        record["time"] = parse_label(record.get("time", "")) or date
    return record


def _parse_role(record: dict[str, str]) -> str | None:
    if "role" not in record:
        return None
    if record["role"].lower() not in ROLES:
        raise InputError(f"the role is {record['role']!r}. It must be gallery, probe or train.")
    return ROLES[record["role"].lower()]


def _parse_sample(record: dict[str, str], directory: Path, resolve: Callable[[Path], Path]) -> Sample:
    written = record["path"].replace("\\", "/")
    image = Path(written).expanduser() if written.startswith("~/") else directory / written
    try:
        # macOS treats NFC and NFD file names as equal, so a manifest written there may have either form.
        forms = (Path(unicodedata.normalize(form, str(image))) for form in ("NFC", "NFD"))
        found = image if image.is_file() else next(filter(Path.is_file, forms), None)
    except OSError as error:
        raise InputError(f"{image} cannot be reached: {error.strerror}.") from None
    if found is None:
        raise InputError(f"there is no file {image}. Correct the path or remove the row.")
    pid, camid, track, time = (parse_label(record.get(name, "")) for name in LABEL_NAMES)
    key = str(resolve(found.parent) / found.name)  # The same key as when the image's path is given directly.
    return parse_span(Sample(key, pid, camid, track, None if time is None else parse_time(time), read_crop), record)


def read_manifest(path: Path) -> dict[str | None, Source]:
    """Return the images of each role: gallery, probe or train, or None if the manifest has no `role` column.

    Relative paths start at the manifest's directory.
    """
    directory, resolve = path.parent.resolve(), cache(Path.resolve)
    roles: dict[str | None, dict[str, Sample]] = {}
    for line, record in _read_records(path):
        try:
            role, sample = _parse_role(record), _parse_sample(record, directory, resolve)
            if roles.setdefault(role, {}).setdefault(sample.key, sample) != sample:
                raise InputError(f"{sample.key} is listed above with other labels. Remove one of the rows.")
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not roles:
        raise InputError(f"{path} lists no images. Add a row for each.")
    for samples in roles.values():
        check_tracks(samples.values(), path)
    return {role: Source(merge_frame_spans(list(samples.values()))) for role, samples in roles.items()}
