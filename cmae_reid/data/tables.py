"""CSV files as people and spreadsheets write them: finding the header, and keeping text from becoming a formula."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from cmae_reid.data.labels import find_columns, normalise_column_name
from cmae_reid.errors import InputError

SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 50  # A title may stand above the header.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t|\r\n]))", r"""(?=[\s"]*[=+\-@])"""


def escape_formula(value: object) -> object:
    """Put an apostrophe wherever a spreadsheet could see a formula, whichever separator it splits on."""
    return re.sub(_CELL_START + _FORMULA, "'", value) if isinstance(value, str) else value


def read_text_lines(path: Path) -> Iterator[str]:
    """The lines of a user's table."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not CSV text in UTF-8 ({error}). Save it as "CSV UTF-8".') from None


def find_header(lines: Sequence[str], column_names: Collection[str]) -> tuple[int, str, list[str]] | None:
    """Return the index, the separator and the cells of the first line that has one of these normalised names."""
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            names = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            if any(normalise_column_name(name) in column_names for name in names):
                return index, separator, names
    return None


def read_named_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells of each filled row. Every one of `columns` is required."""
    lines, names = list(read_text_lines(path)), {normalise_column_name(column): column for column in columns}
    header_index, separator, header = find_header(lines, list(names)[:1]) or (0, ",", [])
    indices = find_columns(header, {name: (name,) for name in names}, path)
    if missing := [column for name, column in names.items() if name not in indices]:
        raise InputError(f"{path} has no column {missing[0]}. Its header must have {', '.join(columns)}.")
    rows = csv.reader(lines[header_index + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            if not "".join(cells).strip() or cells == header:
                continue
            cells = [re.sub(f"{_CELL_START}'{_FORMULA}", "", cell.strip()) for cell in cells] + [""] * len(header)
            yield header_index + 1 + rows.line_num, {names[name]: cells[index] for name, index in indices.items()}
    except csv.Error as error:
        raise InputError(f"{path}, line {header_index + 1 + rows.line_num}: {error}. Check its quotes.") from None
