"""Random sites with known people, on which `train_linker.py` trains.

A site is drawn from a pool of labelled crops. Its size, the share of its people who repeat, its crops for each track,
its fragments, its frequent people and its times all vary.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cmae_reid.arrays import UNLABELLED, l2_normalise
from cmae_reid.data.samples import Sample
from cmae_reid.data.tracks import Tracks
from cmae_reid.linking.transit_times import TransitTimes, fit_transit_times

START_TIME, DAY_SECONDS = 1.7e9, 86_400


@dataclass(frozen=True)
class Pool:
    """(samples, width) codes or features, their labelled tracks, and any table of transit times from other people."""

    rows: np.ndarray
    tracks: Tracks
    transit_times: TransitTimes | None = None

    @cached_property
    def track_rows(self) -> list[np.ndarray]:
        order = np.argsort(self.tracks.sample_tracks, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.tracks.sample_tracks))[:-1])


@dataclass(frozen=True)
class DrawnTrack:
    person: int
    camera: int
    crops: np.ndarray
    start_time: float = np.nan
    end_time: float = np.nan


@dataclass(frozen=True)
class Site:
    """(samples, width) `rows`, unlabelled tracks, each track's true person, and any table that a model would have."""

    rows: np.ndarray
    tracks: Tracks
    people: np.ndarray
    transit_times: TransitTimes | None


def draw_log_uniform(rng: np.random.Generator, lower: float, upper: float) -> float:
    return float(np.exp(rng.uniform(np.log(lower), np.log(upper))))


def select_sparse_tracks(people: np.ndarray, person_count: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of all the tracks of a `share` of `person_count` people, and of one of each other's."""
    shuffled = rng.permutation(len(people))
    pids, first_indices = np.unique(people[shuffled], return_index=True)
    chosen = rng.permutation(len(pids))[:person_count]
    is_selected = np.isin(people, pids[chosen[: round(share * len(chosen))]])
    is_selected[shuffled[first_indices[chosen]]] = True
    return np.flatnonzero(is_selected)


def draw_gaussian_pool(rng: np.random.Generator, person_count: int, further_count: int = 0) -> Pool:
    """Return Gaussian codes, from inseparable to perfectly separable. Person 0 has `further_count` more tracks."""
    width, camera_count, crop_count = int(draw_log_uniform(rng, 24, 256)), rng.integers(1, 9), rng.integers(1, 7)
    people = np.arange(person_count).repeat(rng.integers(2, rng.integers(3, 8), person_count))
    people = np.append(people, np.zeros(further_count, int))
    cameras = rng.integers(camera_count, size=len(people))
    rows = rng.normal(size=(person_count, width))[people] + rng.uniform(0, 0.6) * rng.normal(size=(8, width))[cameras]
    rows = (rows + draw_log_uniform(rng, 0.1, 1.2) * rng.normal(size=rows.shape)).repeat(crop_count, axis=0)
    rows += draw_log_uniform(rng, 0.1, 1.0) * rng.normal(size=rows.shape) + rng.choice([0, 0, 1]) * rng.uniform(0, 2)
    rows *= np.arange(1, width + 1) ** -rng.choice([0, rng.uniform(0, 0.5)])
    samples = [Sample("", str(people[track]), str(cameras[track]), str(track)) for track in range(len(people))]
    tracks = replace(Tracks.from_samples(samples), sample_tracks=np.arange(len(people)).repeat(crop_count))
    return Pool(l2_normalise(rows).astype(np.float32), tracks)


def draw_site(pool: Pool, person_count: int, rng: np.random.Generator) -> Site:
    """Return a site of at most `person_count` people."""
    source = pool.tracks
    share = rng.choice([0, 1, rng.random() ** 2], p=[0.2, 0.25, 0.55])
    max_track_count, max_crop_count = rng.choice([2, 4, 99], p=[0.15, 0.15, 0.7]), rng.choice([1, 2, 4, 8, 99, 99, 99])
    drawn, track_counts = [], np.zeros(source.labels.max() + 1)
    for track in rng.permutation(select_sparse_tracks(source.labels, person_count, share, rng)):
        track_counts[source.labels[track]] += 1
        if track_counts[source.labels[track]] <= max_track_count:
            crops = pool.rows[pool.track_rows[track][:max_crop_count]]
            span = source.start_times[track], source.end_times[track]
            drawn.append(DrawnTrack(source.labels[track], source.cameras[track], crops, *span))
    if rng.random() < (0.5 if person_count < 5 else 0.2) or len(drawn) == 1:
        for person in rng.choice([track.person for track in drawn], rng.choice([1, 1, 3])):
            drawn += _draw_frequent_tracks(pool, person, max_crop_count, rng)

    table = pool.transit_times if rng.random() < 0.7 else None
    if np.isnan(source.start_times).all() or rng.random() < 0.3:
        drawn, table = _simulate_times(drawn, len(source.camera_names), rng)
    if rng.random() < 0.25:
        drawn = _split_into_fragments(drawn, rng)
    return _create_site(drawn, table, rng)


def draw_two_camera_site(pool: Pool, rng: np.random.Generator) -> Site:
    """Return a site with at most one track of each person on each of two cameras, mostly of a single crop."""
    source, cameras = pool.tracks, rng.permutation(len(pool.tracks.camera_names))[:2]
    candidates = rng.permutation(np.flatnonzero(np.isin(source.cameras, cameras)))
    views = np.column_stack([source.labels[candidates], source.cameras[candidates]])
    candidates = candidates[np.unique(views, axis=0, return_index=True)[1]]
    person_count, share = int(draw_log_uniform(rng, 30, 700)), rng.choice([0, 1, rng.random(), rng.random()])
    crop_count, drawn = rng.choice([1, 1, 1, 8]), []
    for track in candidates[select_sparse_tracks(source.labels[candidates], person_count, share, rng)]:
        crops = pool.rows[rng.permutation(pool.track_rows[track])[:crop_count]]
        drawn.append(DrawnTrack(source.labels[track], source.cameras[track], crops))
    return _create_site(drawn, None, rng)


def draw_dominated_site(rng: np.random.Generator) -> Site:
    """Return a Gaussian site on which one person has many tracks, alone or among visitors."""
    person_count = 1 if rng.random() < 0.3 else int(draw_log_uniform(rng, 2, 200))
    pool = draw_gaussian_pool(rng, person_count, int(draw_log_uniform(rng, 1, 500)))
    people, cameras = pool.tracks.labels, pool.tracks.cameras
    chosen = np.union1d(
        select_sparse_tracks(people, person_count, rng.choice([0, 0.2, 1]), rng), np.flatnonzero(people == 0)
    )
    drawn = [DrawnTrack(people[track], cameras[track], pool.rows[pool.track_rows[track]]) for track in chosen]
    return _create_site(*_simulate_times(drawn, cameras.max() + 1, rng), rng)


def draw_video_site(pool: Pool, rng: np.random.Generator) -> Site:
    """Return a few short, crowded videos in which a tracker often loses people. Few people are in two of them."""
    source, drawn = pool.tracks, []
    cameras = rng.permutation(len(source.camera_names))[: rng.integers(1, 7)]
    is_used, loss_share = np.zeros(source.labels.max() + 1, bool), rng.uniform(0.2, 0.9)
    for camera in cameras:
        people = rng.permutation(np.unique(source.labels[(source.cameras == camera) & ~is_used[source.labels]]))
        people, duration = people[: int(draw_log_uniform(rng, 3, 50))], draw_log_uniform(rng, 5, 300)
        is_used[people] = rng.random(len(people)) < 0.95
        all_rows = np.flatnonzero(source.sample_cameras == camera)
        for person in people:
            own_rows = all_rows[source.labels[source.sample_tracks[all_rows]] == person]
            time = START_TIME + rng.uniform(0, duration)
            for index in range(min(rng.geometric(1 - loss_share), 2 * len(own_rows))):
                views = pool.rows[own_rows[np.array([index, index + 1]) % len(own_rows)]]
                seconds = draw_log_uniform(rng, 0.1, 8)
                crops = _draw_consecutive_crops(pool, views, pool.rows[rng.choice(all_rows)], seconds, rng)
                drawn.append(DrawnTrack(person, camera, crops, time, time + seconds))
                time += seconds + draw_log_uniform(rng, 0.1, rng.choice([3, 3, duration]))
    return _create_site(drawn, None, rng)


def _draw_consecutive_crops(
    pool: Pool, views: np.ndarray, occluder: np.ndarray, seconds: float, rng: np.random.Generator
) -> np.ndarray:
    """Return crops between the two `views`. The shorter the track, the more alike they are."""
    count, extent = rng.choice([1, 2, 3, 5, 8, 8, 8]), min(0.8, 0.3 * seconds**0.5)
    progress = np.linspace(0, extent, count)[:, None] + rng.uniform(0, 0.2)
    crops = views[0] + progress * (views[1] - views[0])
    crops += (rng.random() < 0.25) * rng.uniform(0, 0.5) * (occluder - crops)
    variations = [
        np.subtract(*pool.rows[rng.choice(pool.track_rows[track], 2)])
        for track in rng.integers(len(pool.tracks), size=count + 1)
    ]
    return crops + (0.15 + 0.3 * extent) * np.array(variations[1:]) + 0.3 * variations[0]


def _create_site(drawn: list[DrawnTrack], table: TransitTimes | None, rng: np.random.Generator) -> Site:
    start_times, end_times = _distort_times(drawn, rng)
    used_cameras, cameras = np.unique([track.camera for track in drawn], return_inverse=True)
    tracks = Tracks(
        [(str(camera), f"{track:05}") for track, camera in enumerate(cameras)],
        list(map(str, used_cameras)),
        cameras,
        start_times,
        end_times,
        np.full(len(drawn), UNLABELLED),
        np.arange(len(drawn)).repeat([len(track.crops) for track in drawn]),
        np.full((len(drawn), 3), np.nan),
    )
    people = np.unique([track.person for track in drawn], return_inverse=True)[1]
    rows = np.concatenate([track.crops for track in drawn])
    return Site(rows, tracks, people, table and replace(table, camera_names=list(map(str, range(table.camera_count)))))


def _draw_frequent_tracks(pool: Pool, person: int, max_crop_count: int, rng: np.random.Generator) -> list[DrawnTrack]:
    """Return further tracks of `person`: blends of two of their crops, plus other people's variation within a track."""
    own_tracks = np.flatnonzero(pool.tracks.labels == person)
    if rng.random() < 0.4:
        own_tracks = own_tracks[pool.tracks.cameras[own_tracks] == pool.tracks.cameras[own_tracks[0]]]
    own_rows = np.concatenate([pool.track_rows[track] for track in own_tracks])
    mean, noise = pool.rows[own_rows].mean(axis=0), rng.uniform(0.15, 0.45)

    def draw_variation() -> np.ndarray:
        first, second = pool.rows[rng.choice(pool.track_rows[rng.integers(len(pool.tracks))], 2)]
        return noise * (first - second) + 0.05 * (pool.rows[rng.integers(len(pool.rows))] - mean)

    tracks = []
    for track in rng.choice(own_tracks, int(draw_log_uniform(rng, 3, rng.choice([40, 40, 600])))):
        count, offset = min(max_crop_count, len(pool.track_rows[track]), 4), draw_variation()
        crops = 0.9 * (pool.rows[rng.choice(pool.track_rows[track], count, replace=False)] - mean)
        crops += 0.4 * (pool.rows[rng.choice(own_rows, count)] - mean) + [draw_variation() for _ in range(count)]
        start_time = pool.tracks.start_times[track] + rng.uniform(-4, 4) * 3600
        tracks.append(DrawnTrack(person, pool.tracks.cameras[track], mean + offset + crops, start_time, start_time))
    return tracks


def _simulate_times(
    drawn: list[DrawnTrack], camera_count: int, rng: np.random.Generator
) -> tuple[list[DrawnTrack], TransitTimes | None]:
    """Return the tracks on random routes, sometimes all on one camera, and sometimes a table of those routes."""
    camera_factor, duration = int(rng.random() > 0.15), draw_log_uniform(rng, 1, 15)
    delays = draw_log_uniform(rng, 3, 300) * rng.lognormal(0, 0.5, (camera_count, camera_count))
    spread, interval = draw_log_uniform(rng, 0.1, 1.2), draw_log_uniform(rng, 1, 300)
    return_share = rng.choice([0, 0, 0.1, 0.5])

    def draw_spans(people: np.ndarray, cameras: np.ndarray) -> np.ndarray:
        period, spans, latest = interval * len(set(people)), np.empty((len(people), 2)), {}
        for track, (person, camera) in enumerate(zip(people, cameras, strict=True)):
            start_time = START_TIME + rng.uniform(0, period)
            if person in latest:
                previous = latest[person]
                start_time = spans[previous, 1] + delays[cameras[previous], camera] * rng.lognormal(0, spread)
                start_time += (rng.random() < return_share) * rng.uniform(0, period / 2)
            spans[track], latest[person] = (start_time, start_time + duration * rng.lognormal(0, 0.5)), track
        return spans

    people, cameras = np.array([(track.person, camera_factor * track.camera) for track in drawn]).T
    timed = [
        DrawnTrack(track.person, camera, track.crops, *span)
        for track, camera, span in zip(drawn, cameras, draw_spans(people, cameras), strict=True)
    ]
    if rng.random() < 0.6:
        return timed, None
    people, cameras = np.arange(600) // 3, camera_factor * rng.integers(camera_count, size=600)
    times = draw_spans(people, cameras).mean(axis=1)
    others = Tracks.from_samples(
        [Sample("", camid=str(camera), time=time) for camera, time in zip(cameras, times, strict=True)]
    )
    return timed, fit_transit_times(people, others)


def _split_into_fragments(drawn: list[DrawnTrack], rng: np.random.Generator) -> list[DrawnTrack]:
    """Cut tracks in two, as a tracker does when it loses a person."""
    share, pending, fragments = rng.uniform(0.1, 0.9), list(drawn), []
    while pending:
        track = pending.pop()
        if len(track.crops) < 2 or rng.random() > share:
            fragments.append(track)
            continue
        cut = rng.integers(1, len(track.crops))
        end_time, start_time = np.sort(rng.uniform(0, 1, 2)) * (track.end_time - track.start_time) + track.start_time
        fragments.append(replace(track, crops=track.crops[:cut], end_time=end_time))
        pending.append(replace(track, crops=track.crops[cut:], start_time=start_time + 0.01))
    return [replace(track, end_time=np.maximum(track.start_time, track.end_time)) for track in fragments]


def _distort_times(drawn: list[DrawnTrack], rng: np.random.Generator) -> np.ndarray:
    """Return (2, tracks) start and end times: true, absent, meaningless, a day late, offset by camera, or rounded."""
    spans = np.array([(track.start_time, track.end_time) for track in drawn]).T
    match rng.choice(
        ["true", "absent", "shuffled", "late", "offset", "rounded"], p=[0.48, 0.32, 0.05, 0.07, 0.04, 0.04]
    ):
        case "absent":
            return spans * np.nan
        case "shuffled":
            return spans[:, rng.permutation(len(drawn))]
        case "late":
            return spans + (rng.random(len(drawn)) < rng.uniform(0, 0.5)) * rng.normal(DAY_SECONDS, 3600, len(drawn))
        case "offset":
            return spans + rng.uniform(0, 3600, 8)[[track.camera for track in drawn]]
        case "rounded":
            return spans - spans % rng.choice([60, DAY_SECONDS])
    return spans
