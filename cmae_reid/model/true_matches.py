"""Distances between probes and entries of the same person: the evidence for an expected true-match rate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cmae_reid import tuning
from cmae_reid.data.labels import normalise_camera_name
from cmae_reid.serialization.schema import TrueMatchesState

MAX_ENTRY_COUNT = 8  # For one person and view. Larger counts are treated as equal.


class View(NamedTuple):
    """The camera and size class of an image, each None if unknown. Evidence applies only to the same view."""

    camera: str | None
    size_class: int | None

    @classmethod
    def from_image(cls, camid: str | None, area: float | None) -> View:
        """Return the view of an image with `area` pixels. A size class spans a factor of 2 in area."""
        size_class = round(math.log2(min(area, tuning.MAX_DISTINCT_AREA))) if area else None
        return cls(None if camid is None else normalise_camera_name(camid), size_class)


@dataclass(frozen=True)
class TrueMatches:
    """Searches from one view, each with its distances to its own person's entries. It holds no code and no name.

    Attributes:
        people: (searches,) an index for each search's person.
        distances: (searches, entry_views, MAX_ENTRY_COUNT), padded with NaN. The last value is the minimum over all
            further entries.
        is_returning: Whether the model was fitted on other images of these people.
    """

    probe_view: View
    entry_views: list[View]
    people: np.ndarray
    distances: np.ndarray
    is_returning: bool

    @classmethod
    def from_searches(
        cls,
        probe_view: View,
        people: Sequence[object],
        searches: Sequence[Mapping[View, Sequence[float]]],
        is_returning: bool = False,
    ) -> TrueMatches:
        """Build the table from each search's person, and its distances by the view of the entry."""
        entry_views = list(dict.fromkeys(view for search in searches for view in search))
        table = np.full((len(searches), len(entry_views), MAX_ENTRY_COUNT), np.nan, np.float32)
        for row, search in enumerate(searches):
            for view, distances in search.items():
                count = min(len(distances), MAX_ENTRY_COUNT)
                table[row, entry_views.index(view), :count] = [*distances[: count - 1], min(distances[count - 1 :])]
        indices = {person: index for index, person in enumerate(dict.fromkeys(people))}
        person_indices = np.array([indices[person] for person in people], np.int64)
        return cls(probe_view, entry_views, person_indices, table, is_returning)

    def to_state(self) -> TrueMatchesState:
        return {
            "probe_view": self.probe_view,
            "entry_views": self.entry_views,
            "people": self.people,
            "distances": self.distances,
            "is_returning": self.is_returning,
        }

    @classmethod
    def from_state(cls, state: TrueMatchesState) -> TrueMatches:
        entry_views = [View(*view) for view in state["entry_views"]]
        return cls(View(*state["probe_view"]), entry_views, state["people"], state["distances"], state["is_returning"])
