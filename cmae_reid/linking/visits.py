"""From people and times to visits, and to flows between cameras."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cmae_reid.data.tracks import Tracks

VISIT_GAP_MINUTES = 30.0


@dataclass(frozen=True)
class Visit:
    """One person's `tracks`, by start time, with no long gap. Each person's visits have a `number` from 1."""

    person: int
    number: int
    start_time: float
    end_time: float
    tracks: list[int]


@dataclass(frozen=True)
class Flow:
    """Moves within a visit between two camera indices, and the median time from one track's end to the next's start."""

    source: int
    target: int
    count: int
    median_seconds: float


def list_visits(people: np.ndarray, tracks: Tracks, max_gap_seconds: float) -> list[Visit]:
    """Return the visits, by person and time. A track without a time is in none."""
    timed = np.flatnonzero(np.isfinite(tracks.start_times))
    order = timed[np.lexsort((tracks.cameras[timed], tracks.start_times[timed], people[timed]))]
    visits: list[Visit] = []
    for track in order.tolist():
        person, start_time, end_time = int(people[track]), tracks.start_times[track], tracks.end_times[track]
        latest = visits[-1] if visits and visits[-1].person == person else None
        if latest and start_time - latest.end_time < max_gap_seconds:
            latest.tracks.append(track)
            visits[-1] = Visit(person, latest.number, latest.start_time, max(latest.end_time, end_time), latest.tracks)
        else:
            visits.append(Visit(person, latest.number + 1 if latest else 1, start_time, end_time, [track]))
    return visits


def list_flows(visits: list[Visit], tracks: Tracks) -> list[Flow]:
    """Return a flow for each ordered pair of cameras that has a move, the most frequent first."""
    delays = defaultdict(list)
    for visit in visits:
        for earlier, later in pairwise(visit.tracks):
            source, target = tracks.cameras[[earlier, later]].tolist()
            if source != target:
                delays[source, target].append(tracks.start_times[later] - tracks.end_times[earlier])
    flows = [Flow(*cameras, len(seconds), float(np.median(seconds))) for cameras, seconds in sorted(delays.items())]
    return sorted(flows, key=lambda flow: -flow.count)
