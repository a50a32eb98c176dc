"""review.json: a view of the tracks, from which the next run knows which rows and columns `link` wrote."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmae_reid.data.feedback import TrackName
from cmae_reid.errors import InputError, format_option
from cmae_reid.people.records import select_shown_crops
from cmae_reid.people.views import SiteView

_TRACKS_KEY = "cmae_reid_tracks"


@dataclass(frozen=True)
class ReviewFile:
    """The contents of review.json.

    Attributes:
        records: For each track, its row of people.csv, with `start_time`, `end_time` and `images`.
        columns: The columns that `link` wrote to people.csv after camid and track. Any others are the user's.
    """

    records: list[dict[str, Any]]
    columns: Sequence[str]

    @classmethod
    def read(cls, path: Path) -> ReviewFile:
        try:
            content = json.loads(path.read_bytes())
            return cls(list(content[_TRACKS_KEY]), content.get("columns", ()))
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            raise InputError(
                f"{path.parent} has no readable review.json. Give the {format_option('out')} of `link`, or delete a "
                "damaged file."
            ) from None

    @classmethod
    def from_view(cls, view: SiteView) -> ReviewFile:
        rows = []
        for index, record in enumerate(view.records):
            images = [path for path, _ in select_shown_crops(record.images)]
            details = {"start_time": record.start_time, "end_time": record.end_time, "images": images}
            rows.append(view.get_row(index) | details)
        return cls(rows, list(view.columns))

    @staticmethod
    def has_signature(path: Path) -> bool:
        """Return whether the file starts with the prefix that `to_json` writes."""
        with path.open("rb") as file:
            return file.read(64).startswith(f'{{"{_TRACKS_KEY}": '.encode())

    def to_json(self) -> bytes:
        return json.dumps({_TRACKS_KEY: self.records, "columns": self.columns}).encode()

    @property
    def track_names(self) -> list[TrackName]:
        return [(record["camid"], record["track"]) for record in self.records]
