"""Cutting a track that shows two people into parts, each of which is then a track.

An id that a tracker used again becomes `7`, `7part2` and so on, as in `crop`. An identity switch before the fifth
crop gives `7` and `7@5`. That name defines the cut, so feedback about it holds under any model.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count, pairwise

import numpy as np

from cmae_reid.data.feedback import Feedback, TrackName, normalise_track_name
from cmae_reid.data.samples import Sample, group_by_track
from cmae_reid.data.tracks import Tracks

log = logging.getLogger(__name__)

MAX_TRACK_GAP_SECONDS = 600  # No tracker remembers a person for so long, and sampled crops are closer together.
_PART_NAME = re.compile(r"(.+)@([1-9]\d{0,8})")


def split_part_name(track: str) -> tuple[str, int]:
    """Return the whole track's name and the index of the part's first crop: ("7", 4) for 7@5, and ("7", 0) for 7."""
    match = _PART_NAME.fullmatch(track)
    return (match[1], int(match[2]) - 1) if match else (track, 0)


def strip_reuse_suffix(track: str) -> str:
    """Return the tracker's id: 7 for 7part2."""
    return re.sub(r"(?<=.)(part\d+)+$", "", track)


def get_whole_name(name: TrackName) -> TrackName:
    """Return the normalised name of the track that `name` is, or is a part of."""
    return normalise_track_name((name[0], split_part_name(name[1])[0]))


def split_reused_tracks(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples, with a new track wherever one is unseen for over MAX_TRACK_GAP_SECONDS."""
    samples, used_names, split_count = list(samples), {(sample.camid, sample.track) for sample in samples}, 0
    for rows in group_by_track(samples):
        spans = sorted((*span, row) for row in rows if (span := _get_time_span(samples[row])))
        camid, name = samples[rows[0]].camid, samples[rows[0]].track
        names = (f"{name}part{number}" for number in count(2) if (camid, f"{name}part{number}") not in used_names)
        part_name, last_seen = name, np.inf
        for index, (start_time, end_time, row) in enumerate(spans):
            if start_time - last_seen > MAX_TRACK_GAP_SECONDS:
                part_name, split_count = next(names), split_count + 1
            last_seen = max(last_seen, end_time) if index else end_time
            if part_name != name:
                samples[row] = replace(samples[row], track=part_name)
    if split_count:
        log.info(f"{split_count:,} track id(s) are used again after a gap, and were split as in 7 and 7part2.")
    return samples


def _get_time_span(sample: Sample) -> tuple[float, float] | None:
    times = [time for time in (sample.start_time, sample.time, sample.end_time) if time is not None]
    return (min(times), max(times)) if times else None


def list_ordered_tracks(samples: Sequence[Sample]) -> list[list[int]]:
    """Return the rows, in order of time, of each unlabelled track whose crops have distinct times or are frames."""
    ordered_tracks = []
    for rows in group_by_track(samples):
        crops = [samples[row] for row in rows]
        if len(rows) == 1 or any(crop.pid is not None for crop in crops):
            continue
        if len({crop.time for crop in crops} - {None}) == len(rows) or all(crop.frame_span for crop in crops):
            ordered_tracks.append(sorted(rows, key=lambda row: (samples[row].time or 0, samples[row].key)))
    return ordered_tracks


def find_marked_cuts(samples: Sequence[Sample], feedback: Feedback) -> set[int]:
    """Return the first row of each part that `feedback` names."""
    indices = defaultdict(set)
    for name in {name for pair in feedback.pairs for name in (pair.first, pair.second)}:
        if match := _PART_NAME.fullmatch(name[1]):
            indices[get_whole_name(name)].add(int(match[2]) - 1)
    cut_rows = set()
    for rows in list_ordered_tracks(samples) if indices else ():
        name = normalise_track_name((samples[rows[0]].camid or "", samples[rows[0]].track or ""))
        cut_rows |= {rows[index] for index in indices.get(name, ()) if 0 < index < len(rows)}
    return cut_rows


def cut_tracks(samples: Sequence[Sample], cut_rows: Collection[int]) -> list[Sample]:
    """Return the samples, with a new part from each of `cut_rows` on. A part ends or starts at a crop beside a cut."""
    cut_samples, used_names = list(samples), {(sample.camid, sample.track) for sample in samples}
    for rows in list_ordered_tracks(samples) if cut_rows else ():
        first = samples[rows[0]]
        cuts = [index for index in range(1, len(rows)) if rows[index] in cut_rows]
        cuts = [index for index in cuts if (first.camid, f"{first.track}@{index + 1}") not in used_names]
        for start, stop in pairwise([0, *cuts, len(rows)]) if cuts else ():
            for row in rows[start:stop]:
                cut_samples[row] = _assign_part(samples[row], start, stop, len(rows))
    return cut_samples


def _assign_part(sample: Sample, start: int, stop: int, crop_count: int) -> Sample:
    frame_span = sample.frame_span
    if frame_span:  # The crops are taken to be evenly spaced.
        video, first_frame, last_frame = frame_span
        frames = np.linspace(first_frame, last_frame, crop_count)
        frame_span = video, round(frames[start]), round(frames[stop - 1])
    return replace(
        sample,
        track=f"{sample.track}@{start + 1}" if start else sample.track,
        start_time=None if start else sample.start_time,
        end_time=sample.end_time if stop == crop_count else None,
        frame_span=frame_span,
    )


def cut_marked_tracks(samples: Sequence[Sample], feedback: Feedback) -> list[Sample]:
    """Return the samples, cut at each part that `feedback` names. Raise if its pairs cannot hold for those tracks."""
    cut_samples = cut_tracks(samples, find_marked_cuts(samples, feedback))
    feedback.resolve_pairs(Tracks.from_samples(cut_samples))
    return cut_samples
