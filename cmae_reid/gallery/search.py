"""A search as the commands and the server answer it: ranked matches, a threshold and a verdict for each probe."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cmae_reid import tuning
from cmae_reid.data.samples import Sample, compute_track_means
from cmae_reid.data.times import Time, format_time
from cmae_reid.errors import InputError
from cmae_reid.gallery.gallery import Gallery
from cmae_reid.gallery.labels import compute_track_areas
from cmae_reid.gallery.match_rates import compute_mean_cosine
from cmae_reid.model.matcher import Matcher

TRANSIT_SHORTLIST = 1000  # Transit times reorder this many of the nearest entries.
ENTRIES_PER_TRACK, MAX_DEPTH = 8, 16_000  # A search for tracks starts with so many entries each, and goes this deep.


@dataclass(frozen=True)
class SearchRequest:
    """What to find for each probe. The fields are those of `search`."""

    k: int = 10
    by_person: bool = False
    camera: object = None
    exclude_camera: object = None
    since: Time | None = None
    until: Time | None = None
    false_match_rate: float | None = None
    other_cameras: bool = False
    by_gallery_track: bool = False
    transit_times: bool = False


@dataclass(frozen=True)
class _Hit:
    entry: Sample
    distance: float


def drop_none_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def check_request(matcher: Matcher, samples: Sequence[Sample], request: SearchRequest) -> None:
    """Refuse options that the model, or these probes, cannot serve."""
    if request.transit_times:
        matcher.compute_transit_bonuses([], [])
    for sample in samples if request.other_cameras or request.transit_times else ():
        option = "--transit-times" if request.transit_times else "--other-cameras"
        if sample.camid is None:
            raise InputError(f"{option} needs the camera of {sample.key}. Give --probe-camera, --layout or a manifest.")
        if request.transit_times and sample.time is None:
            raise InputError(f"{option} needs the time of {sample.key}. Give a manifest with the column time.")


def execute_search(
    gallery: Gallery,
    matcher: Matcher,
    codes: np.ndarray,
    samples: Sequence[Sample],
    groups: Sequence[list[int]],
    request: SearchRequest,
    areas: Sequence[int | None] | None = None,
) -> list[dict[str, Any]]:
    """Return the answer for each group of rows of the samples' (samples, dim) codes: one image, or a track.

    `areas` has each sample's number of pixels, where it is known.
    """
    check_request(matcher, samples, request)
    means = compute_track_means(codes, groups)
    probes = [_summarise_track([samples[row] for row in rows]) for rows in groups]
    with gallery.lock_for_searching():
        gallery.check_model(matcher)
        hits = _find_hits(gallery, matcher, means, probes, request)
        if request.false_match_rate is None:
            return [{"matches": [_format_hit(hit, None) for hit in own]} for own in hits]
        thresholds = gallery.compute_thresholds(
            means,
            request.false_match_rate,
            probe_camid=[probe.camid for probe in probes],
            probe_areas=None if areas is None else compute_track_areas(areas, groups),
            other_cameras=request.other_cameras,
            camid=request.camera,
            exclude_camid=request.exclude_camera,
            since=request.since,
            until=request.until,
            matcher=matcher,
        )
    nearest_distances = np.array([min((hit.distance for hit in own), default=np.inf) for own in hits])
    verdicts, answers = thresholds.compute_verdicts(nearest_distances), []
    for row, own in enumerate(hits):
        threshold, rate = float(thresholds.distances[row]), float(thresholds.true_match_rates[row])
        answer = {
            "threshold": threshold,
            "true_match_rate": None if math.isnan(rate) else rate,
            "verdict": str(verdicts[row]),
            "matches": [_format_hit(hit, threshold) for hit in own],
        }
        answers.append(drop_none_values(answer))
    return answers


def retract_estimate(answer: dict[str, Any]) -> None:
    """Remove what depends on the true-match evidence from an answer, once its probe is known to have drifted."""
    answer.pop("true_match_rate", None)
    if answer["verdict"] == "no match":
        answer["verdict"] = "cannot tell"


def _summarise_track(samples: Sequence[Sample]) -> Sample:
    times = [sample.time for sample in samples if sample.time is not None]
    return Sample(samples[0].key, camid=samples[0].camid, time=(min(times) + max(times)) / 2 if times else None)


def _find_hits(
    gallery: Gallery, matcher: Matcher, codes: np.ndarray, probes: Sequence[Sample], request: SearchRequest
) -> list[list[_Hit]]:
    """Probes that leave out the same camera are searched together, and deeper until each has k results."""
    rows_by_camera: dict[str | None, list[int]] = defaultdict(list) if probes else {None: []}
    for row, probe in enumerate(probes):
        rows_by_camera[probe.camid if request.other_cameras else None].append(row)
    found: list[list[_Hit]] = [[] for _ in probes]
    for own_camera, rows in rows_by_camera.items():
        depth = request.k * (ENTRIES_PER_TRACK if request.by_gallery_track else 1)
        if request.transit_times and depth > 0:
            depth = max(depth, TRANSIT_SHORTLIST)
        while True:
            hits = gallery.search(
                codes[rows],
                depth,
                request.by_person and not request.transit_times,
                request.exclude_camera,
                camid=request.camera,
                since=request.since,
                until=request.until,
                own_camid=own_camera,
            )
            for index, row in enumerate(rows):
                columns = hits.keys, hits.pids, hits.camids, hits.tracks, hits.times
                entries = list(map(Sample, *(column[index] for column in columns), strict=True))
                ranked = list(map(_Hit, entries, hits.distances[index].tolist(), strict=True))
                found[row] = _select_hits(matcher, probes[row], ranked, request)
            rows = [row for row in rows if len(found[row]) < request.k]
            if not rows or hits.keys.shape[1] < depth or depth >= MAX_DEPTH:
                break
            depth = min(4 * depth, MAX_DEPTH)
    return found


def _select_hits(matcher: Matcher, probe: Sample, hits: list[_Hit], request: SearchRequest) -> list[_Hit]:
    """Return the best k, with one for each person or gallery track if that was requested."""
    if request.transit_times:
        (bonuses,) = matcher.compute_transit_bonuses([probe], [hit.entry for hit in hits])
        hits = [hits[index] for index in np.argsort(np.square([hit.distance for hit in hits]) - bonuses, kind="stable")]
    best: dict[object, _Hit] = {}
    for hit in hits:
        name: object = hit.entry.key
        if request.by_person and hit.entry.pid is not None:
            name = (hit.entry.pid,)
        elif request.by_gallery_track and hit.entry.track is not None:
            name = hit.entry.camid, hit.entry.track
        best.setdefault(name, hit)
    return list(best.values())[: request.k]


def _format_hit(hit: _Hit, threshold: float | None) -> dict[str, Any]:
    entry = hit.entry
    match = {
        "key": entry.key,
        "distance": hit.distance,
        "pid": entry.pid,
        "camid": entry.camid,
        "track": entry.track,
        "time": None if entry.time is None else format_time(entry.time),
        "accepted": None if threshold is None else hit.distance < threshold,
    }
    return drop_none_values(match)


def describe_drift(matcher: Matcher, codes: np.ndarray) -> str | None:
    """Return a warning if the (searches, dim) codes do not look like the model's training probes.

    The encoders centre each camera, so different people's codes are uncorrelated. A change of camera moves them all.
    """
    if len(codes) < tuning.MIN_DRIFT_SEARCHES or not len(matcher.probe_codes):
        return None
    actual, expected = compute_mean_cosine(codes), compute_mean_cosine(matcher.probe_codes)
    if actual < expected + tuning.DRIFT_COSINE:
        return None
    return (
        f"These {len(codes):,} probes have a mean cosine of {actual:.2f} to one another, where the training probes had "
        f"{expected:.2f}. Unless they show only a few people, the camera has changed and the threshold may not hold. "
        "Fit the model again."
    )
