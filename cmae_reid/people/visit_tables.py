"""visits.csv and flows.csv, which `link` writes beside people.csv."""

import csv
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from cmae_reid.data.tables import escape_formula
from cmae_reid.data.times import format_time
from cmae_reid.data.tracks import Tracks
from cmae_reid.linking.visits import Flow, Visit
from cmae_reid.serialization.atomic_write import StrPath, check_output_path

COLUMNS = {
    "visits.csv": ("person", "visit", "start", "end", "seconds", "cameras"),
    "flows.csv": ("from", "to", "count", "median_seconds"),
}
ROUTE_SEPARATOR = " > "


def check_visit_tables(directory: Path, inputs: Sequence[StrPath | None]) -> None:
    """Refuse to replace an input, or a table that has other columns than `link` writes."""
    for name, columns in COLUMNS.items():
        check_output_path(directory / name, "as `link` writes it", partial(_has_header, columns), inputs)


def _has_header(columns: Sequence[str], path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline().strip().replace('"', "").replace(";", ",") == ",".join(columns)


def write_visit_tables(directory: Path, visits: Sequence[Visit], flows: Sequence[Flow], tracks: Tracks) -> None:
    """Write both files. `Visit.person` is a person's number."""
    visit_rows, spellings = [], tracks.camera_spellings
    for visit in visits:
        cameras = ROUTE_SEPARATOR.join(dict.fromkeys(spellings[camera] for camera in tracks.cameras[visit.tracks]))
        times = format_time(visit.start_time), format_time(visit.end_time), round(visit.end_time - visit.start_time, 3)
        visit_rows.append((visit.person, visit.number, *times, cameras))
    _write_table(directory / "visits.csv", visit_rows)
    flow_rows = [(spellings[f.source], spellings[f.target], f.count, round(f.median_seconds, 3)) for f in flows]
    _write_table(directory / "flows.csv", flow_rows)


def _write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows([COLUMNS[path.name], *(map(escape_formula, row) for row in rows)])
