"""User-edited CSV files: header detection, lossless rewriting and formula escaping."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cmae_reid.data.labels import find_columns, normalise_column_name
from cmae_reid.errors import InputError

SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 50  # A title may precede the header.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t|\r\n]))", r"""(?=[\s"]*[=+\-@])"""


def escape_formula(value: object) -> object:
    """Put an apostrophe wherever a spreadsheet could see a formula, whichever separator it splits on."""
    return re.sub(_CELL_START + _FORMULA, "'", value) if isinstance(value, str) else value


def read_text_lines(path: Path) -> Iterator[str]:
    """Yield the lines of the UTF-8 file at `path`, or raise `InputError`."""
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


@dataclass(frozen=True)
class Row:
    """One record of a `Table`.

    Attributes:
        line: The number of its last line in the file.
        cells: Its cells as they were saved, at least one for each column of the header.
        values: The cells of the required columns, stripped and unescaped. Empty for a blank row or a repeated header.
    """

    line: int
    cells: list[str]
    values: dict[str, str]


@dataclass(frozen=True)
class Table:
    """A user's CSV file, with everything that is needed to write it back.

    Attributes:
        preamble: The text above the header.
        indices: The index in `header` of each required column.
    """

    header: list[str]
    indices: dict[str, int]
    rows: Sequence[Row] = ()
    separator: str = ","
    preamble: str = ""

    @classmethod
    def read(cls, path: Path, columns: Sequence[str]) -> Table:
        """Read a file that has every one of `columns`. A missing or empty file gives a table without rows."""
        lines = list(read_text_lines(path)) if path.exists() else []
        if not "".join(lines).strip():
            return cls(list(columns), {column: index for index, column in enumerate(columns)})
        names = {normalise_column_name(column): column for column in columns}
        header_index, separator, header = find_header(lines, list(names)[:1]) or (0, ",", [])
        found = find_columns(header, {name: (name,) for name in names}, path)
        if missing := [column for name, column in names.items() if name not in found]:
            raise InputError(f"{path} has no column {missing[0]}. Its header must have {', '.join(columns)}.")
        indices, rows = {names[name]: index for name, index in found.items()}, []
        reader = csv.reader(lines[header_index + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                is_filled = "".join(cells).strip() and cells != header
                cells += [""] * (len(header) - len(cells))
                values = {name: _unescape_formula(cells[index].strip()) for name, index in indices.items() if is_filled}
                rows.append(Row(header_index + 1 + reader.line_num, cells, values))
        except csv.Error as error:
            raise InputError(f"{path}, line {header_index + 1 + reader.line_num}: {error}. Check its quotes.") from None
        return cls(header, indices, rows, separator, "".join(lines[:header_index]))

    @property
    def filled_rows(self) -> list[Row]:
        return [row for row in self.rows if row.values]

    def update_row(self, row: Row | None, values: Mapping[str, str]) -> Row:
        """Return `row`, or a new last row, with these `values` in required columns."""
        last_line = self.rows[-1].line if self.rows else self.preamble.count("\n") + 1
        row = row or Row(last_line + 1, [""] * len(self.header), {})
        cells = list(row.cells)
        for name, value in values.items():
            cells[self.indices[name]] = str(escape_formula(value))
        return Row(row.line, cells, {**row.values, **values})

    def to_csv(self) -> bytes:
        text = io.StringIO()
        text.write(self.preamble.replace("\n", "\r\n"))
        csv.writer(text, delimiter=self.separator).writerows([self.header, *(row.cells for row in self.rows)])
        return text.getvalue().encode("utf-8-sig", "replace")


def _unescape_formula(cell: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", "", cell)
