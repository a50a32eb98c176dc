"""`link --append` and `OnlineLinker`: python benchmarks/online.py [PART...]

The parts on Market-1501 need CMAE_REID_MARKET. Their model is fitted on the training people, with no identities.
"""

import multiprocessing
import os
import resource
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import psutil
from common import SCRATCH, SEEDS, main, print_header, print_row
from linking import draw_rows
from market_site import START_TIME
from PIL import Image
from site_features import (
    LabelledFeatures,
    extract_once,
    fit_matcher,
    get_market_model,
    load_market,
    load_market_features,
)

from cmae_reid import Matcher, OnlineLinker, fit, link
from cmae_reid.data.images import read_image
from cmae_reid.data.samples import Sample, group_by_track
from cmae_reid.data.track_parts import split_part_name
from cmae_reid.linking.metrics import score_links
from cmae_reid.workflows.info import info

BATCH_SECONDS, DAY_SECONDS = 600, 86_400
WIDTH, CAMERA_COUNT, TRACKS_PER_PERSON = 320, 8, 4


def create_table(site: LabelledFeatures, rows: Sequence[int]) -> dict[str, object]:
    labels = {name: [getattr(site.samples[row], name) for row in rows] for name in ("camid", "track", "time")}
    return labels | {"features": site.features[rows]}


def list_tracks_by_end(samples: Sequence[Sample]) -> list[list[int]]:
    tracks = [sorted(rows, key=lambda row: samples[row].time) for rows in group_by_track(samples)]
    return sorted(tracks, key=lambda rows: samples[rows[-1]].time)


def append_batches(site: LabelledFeatures, matcher: Matcher, directory: Path) -> None:
    """A batch has the crops of ten minutes, so a track may continue in the next one."""
    indices = np.array([sample.time // BATCH_SECONDS for sample in site.samples])
    for index in np.unique(indices):
        link(create_table(site, np.flatnonzero(indices == index)), directory, model=matcher, append=True)


def add_single_tracks(site: LabelledFeatures, matcher: Matcher, directory: Path) -> None:
    with OnlineLinker.open(directory, matcher) as linker:
        for rows in list_tracks_by_end(site.samples):
            first, last = site.samples[rows[0]], site.samples[rows[-1]]
            linker.add_track(site.features[rows], first.camid, first.track, first.time, last.time)


def link_at_once(site: LabelledFeatures, matcher: Matcher, directory: Path) -> None:
    link(create_table(site, np.arange(len(site.samples))), directory, model=matcher)


def score_directory(directory: Path, samples: Sequence[Sample]) -> list[object]:
    """Return the precision, the recall, the F1, the count's error and the share of tracks that changed number."""
    pids = {(sample.camid, sample.track): sample.pid for sample in samples}
    with OnlineLinker.open(directory) as linker:
        people, events = linker.read_view().numbers_by_name, linker.list_events(limit=10**9)
    true_people = [pids[camid, split_part_name(track)[0]] for camid, track in people]
    scores = score_links(np.array(list(people.values())), np.unique(true_people, return_inverse=True)[1])
    changed = {name for event in events if event.previous_person for name in event.tracks}
    shares = [100 * share for share in (scores.precision, scores.recall, scores.f1)]
    return [*shares, f"{scores.count_error:+.1%}", f"{len(changed) / len(people):.1%}"]


def compare_modes(modes: dict[str, object]) -> None:
    test, matcher = load_market()
    print_header("Who repeats", "Arrival", "Precision", "Recall", "F1", "Count", "Changed number", "Processor seconds")
    for name, share in {"A fifth": 0.2, "All": 1}.items():
        site = test.select_rows(next(draw_rows(test.samples, 750, share)))
        for mode, feed_site in modes.items():
            start_time = time.process_time()
            feed_site(site, matcher, directory := SCRATCH / f"{name}, {mode}")
            print_row(name, mode, *score_directory(directory, site.samples), time.process_time() - start_time)


def batches() -> None:
    compare_modes({"One batch": link_at_once, "Every ten minutes": append_batches})


def single_tracks() -> None:
    compare_modes({"One track at a time": add_single_tracks})


def read_moved_image(path: Path) -> np.ndarray:
    """Return the crop tilted, cut off at the knees, darkened and tinted."""
    image = Image.fromarray(read_image(path)).rotate(8, Image.Resampling.BILINEAR)
    image = image.resize(image.size, Image.Resampling.BILINEAR, (4, 0, image.width - 4, int(0.8 * image.height)))
    return (255 * (np.asarray(image) / 255 * [1, 0.9, 0.7]) ** 1.3).astype(np.uint8)


def moved_camera() -> None:
    """Camera 3 moves halfway. Each refit is on the site's own tracks, and keeps the backbone's adapters."""
    test, matcher = load_market()
    move_time = np.median([sample.time for sample in test.samples])
    is_moved = np.array([sample.camid == "3" and sample.time > move_time for sample in test.samples])
    samples = [
        replace(s, reader=read_moved_image) if moved else s for s, moved in zip(test.samples, is_moved, strict=True)
    ]
    moved = extract_once("Market-1501 moved", samples, lambda: get_market_model().extractor)
    renamed = replace(
        moved, samples=[replace(s, camid="7") if m else s for s, m in zip(samples, is_moved, strict=True)]
    )
    print_header("Camera 3", "Model", "Precision", "Recall", "F1", "Count", "Changed number", "Seconds from the move")
    rows = next(draw_rows(test.samples, 120, 1))
    for name, site in {"Still": test, "Moved": moved, "Moved, under a new name": renamed}.items():
        site, directory = site.select_rows(rows), SCRATCH / name
        link_at_once(site, matcher, directory)
        with OnlineLinker.open(directory) as linker:
            changes = linker.read_view().settings.camera_changes
        delays = ", ".join(f"{camera}: {times[0] - move_time:+.0f}" for camera, times in changes.items())
        print_row(name, "Of the training people", *score_directory(directory, site.samples), delays)
        refitted = fit_matcher(site)
        shutil.copytree(directory, appended_directory := SCRATCH / f"{name}, appended")
        link_at_once(site, refitted, directory)
        print_row(name, "Refitted, and linked afresh", *score_directory(directory, site.samples), "")
        link(create_table(site, np.arange(len(rows))), appended_directory, model=refitted, append=True)
        print_row(name, "Refitted, with --append", *score_directory(appended_directory, site.samples), "")
    train = load_market_features("train")
    earlier_samples = [replace(s, track=f"earlier{s.track}", time=s.time - DAY_SECONDS) for s in train.samples]
    both = LabelledFeatures([*earlier_samples, *site.samples], np.vstack([train.features, site.features]), site.blocks)
    link_at_once(site, matcher, directory := SCRATCH / "both")
    link(create_table(site, np.arange(len(rows))), directory, model=fit_matcher(both), append=True)
    print_row(name, "Refitted with the training crops too", *score_directory(directory, site.samples), "")


def draw_tracks(people: np.ndarray, seconds_per_person: float) -> dict[str, np.ndarray]:
    """Return one row of features for each track. Each person passes four cameras, about a minute apart."""
    rng, steps = np.random.default_rng([SEEDS[0], people[0]]), np.tile(np.arange(TRACKS_PER_PERSON), len(people))
    cameras = (rng.integers(CAMERA_COUNT, size=len(people)).repeat(TRACKS_PER_PERSON) + steps) % CAMERA_COUNT
    features = rng.normal(size=(len(people), WIDTH)).repeat(TRACKS_PER_PERSON, axis=0)
    features += 0.5 * rng.normal(size=features.shape)
    track_people = people.repeat(TRACKS_PER_PERSON)
    return {
        "features": (features * np.arange(1, WIDTH + 1) ** -0.5).astype(np.float32),
        "camid": cameras,
        "track": TRACKS_PER_PERSON * track_people + steps,
        "time": START_TIME + seconds_per_person * track_people + rng.normal(60, 5, len(steps)) * steps,
    }


def iterate_tracks(table: dict[str, np.ndarray]) -> Iterator[tuple[object, ...]]:
    """Yield the arguments of `add_track`, in order of time."""
    for row in np.argsort(table["time"]):
        yield table["features"][[row]], table["camid"][row], table["track"][row], table["time"][row]


@cache
def fit_synthetic_model() -> Matcher:
    return fit(site=draw_tracks(np.arange(10**6, 10**6 + 500), 5)).matcher


def latency() -> None:
    """`add_track` on features, with its commit. The two sizes alternate, so that both see the same load."""
    matcher, linkers, arrivals, seconds = fit_synthetic_model(), {}, {}, {}
    for track_count in (10_000, 100_000):
        people, directory = np.arange(track_count // TRACKS_PER_PERSON), SCRATCH / str(track_count)
        link(draw_tracks(people, 5), directory, model=matcher)
        linkers[track_count], seconds[track_count] = OnlineLinker.open(directory), []
        arrivals[track_count] = iterate_tracks(draw_tracks(len(people) + np.arange(110), 5))
    for _ in range(110 * TRACKS_PER_PERSON):
        for track_count, linker in linkers.items():
            start_times = time.perf_counter(), time.process_time()
            linker.add_track(*next(arrivals[track_count]))
            seconds[track_count].append(np.subtract((time.perf_counter(), time.process_time()), start_times))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB.")
    print_header("Tracks kept", "Median ms", "99th percentile", "Longest", "Mean", "Median of processor time")
    for track_count, values in seconds.items():
        wall, processor = 1000 * np.transpose(values)
        print_row(f"{track_count:,}", *np.percentile(wall, [50, 99, 100]), wall.mean(), np.median(processor))


def month() -> None:
    """One process with `keep_days=1`: 400 tracks a day, in batches of eight hours, and some of them singly."""
    directory, people_per_day = SCRATCH / "month", 100
    print_header("Day", "Tracks", "Events", "Gallery MB", "Directory MB", "Memory MB")
    with OnlineLinker.open(directory, fit_synthetic_model(), keep_days=1) as linker:
        for day in range(30):
            *batch_people, last_people = np.split(day * people_per_day + np.arange(people_per_day), [32, 64, 96])
            for people in batch_people:
                link(draw_tracks(people, DAY_SECONDS / people_per_day), directory, append=True)
            for arguments in iterate_tracks(draw_tracks(last_people, DAY_SECONDS / people_per_day)):
                linker.add_track(*arguments)
            if day % 5 == 4 or day == 1:
                sizes = {path.name: path.stat().st_size / 1e6 for path in directory.iterdir()}
                counts = info(directory)["entries"], len(linker.list_events(limit=10**9))
                memory = psutil.Process().memory_info().rss / 1e6
                print_row(day + 1, *counts, f"{sizes['people.gallery']:.2f}", f"{sum(sizes.values()):.2f}", memory)


def kills() -> None:
    """Kill a writer 200 times. The tracks all overlap on one camera, so a number that two share was repeated."""
    directory, rng, context = SCRATCH / "kills", np.random.default_rng(SEEDS[0]), multiprocessing.get_context("fork")
    first_tracks = draw_tracks(np.arange(50), 5) | {"camid": [0] * 200, "time": [START_TIME - 1] * 200}
    link(first_tracks, directory, model=fit_synthetic_model())

    def add_tracks(first_person: int, connection: object) -> None:
        linker = OnlineLinker.open(directory)
        for person in count(first_person):
            features = draw_tracks(np.array([person]), 5)["features"][:1]
            connection.send(("0", f"t{person}", linker.add_track(features, 0, f"t{person}", START_TIME - 1).person))

    acknowledged, journal_count, journal_path = {}, 0, directory / "people.gallery-journal"
    for attempt in range(1, 201):
        receiver, sender = context.Pipe(duplex=False)
        (child := context.Process(target=add_tracks, args=(100 * attempt, sender))).start()
        receiver.poll(60)
        deadline = time.monotonic() + 1
        while attempt % 2 and not journal_path.exists() and time.monotonic() < deadline:  # Half aim at a commit.
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, 0.003 if attempt % 2 else 0.1))
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        journal_count += journal_path.exists()
        while receiver.poll():
            camid, track, number = receiver.recv()
            acknowledged[camid, track] = number
    people = link(out=directory, append=True).people
    info(directory)  # Verifies every checksum.
    print_header("Kills", "During a commit", "Acknowledged", "Lost", "Repeated numbers")
    repeated_count = len(people) - len(set((people | acknowledged).values()))
    print_row(200, journal_count, len(acknowledged), len(acknowledged.keys() - people.keys()), repeated_count)


if __name__ == "__main__":
    main(batches, single_tracks, moved_camera, latency, month, kills)
