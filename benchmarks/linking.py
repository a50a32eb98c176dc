"""`link`: python benchmarks/linking.py [PART...]

The parts on Market-1501 need CMAE_REID_MARKET, and `video` needs CMAE_REID_MOT15. No fit is given an identity. Scores
are over all pairs of tracks, and a count's error is that of the people in people.csv unless it is called an estimate.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from common import BACKBONES, COMMAND, SCRATCH, SEEDS, main, print_header, print_row, run_process
from market_site import START_TIME, hide_people, write_manifest
from scipy.cluster.hierarchy import fcluster, linkage
from simulated_sites import DAY_SECONDS, select_sparse_tracks
from site_features import LabelledFeatures, extract_features, load_market, load_small_sites
from video_site import compute_idf1, crop_videos

from cmae_reid import TrackLinker
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.sources import read_site
from cmae_reid.data.tracks import Tracks
from cmae_reid.linking.assignments import PersonCount
from cmae_reid.linking.metrics import find_right_assignments, score_links
from cmae_reid.linking.transit_times import TransitTimes
from cmae_reid.model.site.fit import fit_site
from cmae_reid.workflows.evaluate_people import evaluate_people
from cmae_reid.workflows.link import link

SHARES = {"None": 0, "A twentieth": 0.05, "A fifth": 0.2, "All": 1}
SCORE_TITLES = "Precision", "Recall", "F1", "Count", "Estimate", "In range"
BIN_COUNT = 5


@dataclass(frozen=True)
class Outcome:
    """The (tracks,) found people, their scores and the true people, and the estimated count."""

    people: np.ndarray
    scores: np.ndarray
    true_people: np.ndarray
    count: PersonCount


def link_codes(codes: np.ndarray, samples: Sequence[Sample], linker: TrackLinker) -> Outcome:
    """A part of a track has the true person of its first crop."""
    _, tracks, links = linker.link_samples(codes, hide_people(samples))
    pids = np.unique([sample.pid for sample in samples], return_inverse=True)[1]
    first_rows = np.unique(tracks.sample_tracks, return_index=True)[1]
    return Outcome(links.people, links.scores, pids[first_rows], links.person_count)


def summarise_outcomes(outcomes: Sequence[Outcome]) -> list[str]:
    """Return the cells under SCORE_TITLES: precision and recall of all the draws' pairs, and the mean errors."""
    people, true_people = (
        np.concatenate([getattr(outcome, name) * len(outcomes) + draw for draw, outcome in enumerate(outcomes)])
        for name in ("people", "true_people")
    )
    scores = score_links(people, true_people)
    counts = [(outcome.count, len(set(outcome.true_people))) for outcome in outcomes]
    estimate_error = np.mean([count.estimate / true_count - 1 for count, true_count in counts])
    covered_count = sum(count.lower <= true_count <= count.upper for count, true_count in counts)
    shares = scores.precision, scores.recall, scores.f1
    cells = ["" if scores.recall is None or share is None else f"{100 * share:.1f}" for share in shares]
    return [*cells, f"{scores.count_error:+.1%}", f"{estimate_error:+.1%}", f"{covered_count} of {len(outcomes)}"]


def print_calibration(outcomes: dict[str, list[Outcome]]) -> None:
    print_header("Mean score → share that is right (tracks)", *(f"From {i / BIN_COUNT}" for i in range(BIN_COUNT)))
    for name, own in outcomes.items():
        scores = np.concatenate([outcome.scores for outcome in own])
        is_right = np.concatenate([find_right_assignments(outcome.people, outcome.true_people) for outcome in own])
        bins = [np.minimum(scores * BIN_COUNT // 1, BIN_COUNT - 1) == index for index in range(BIN_COUNT)]
        print_row(
            name, *(f"{scores[b].mean():.2f} → {is_right[b].mean():.2f} ({b.sum():,})" if b.any() else "" for b in bins)
        )


def draw_rows(samples: Sequence[Sample], person_count: int, share: float) -> Iterator[np.ndarray]:
    """Yield the rows of a sparse site for each seed."""
    tracks = Tracks.from_samples(samples)
    for seed in SEEDS:
        chosen = select_sparse_tracks(tracks.labels, person_count, share, np.random.default_rng(seed))
        yield np.flatnonzero(np.isin(tracks.sample_tracks, chosen))


@cache
def encode_market() -> tuple[LabelledFeatures, np.ndarray, TransitTimes | None]:
    """Return the labelled test images, their codes under the site model of the training images, and its table."""
    test, matcher = load_market()
    return test, test.compute_codes(matcher.encoders), matcher.transit_times


def link_market(person_count: int, share: float, **parameters: object) -> list[Outcome]:
    test, codes, table = encode_market()
    linker = TrackLinker(transit_times=table).set_params(**parameters)
    draws = list(draw_rows(test.samples, person_count, share))[: 1 if (person_count, share) == (750, 1) else None]
    return [link_codes(codes[rows], [test.samples[row] for row in rows], linker) for rows in draws]


def market() -> None:
    """`link --model`. Without times, tracks that overlap are still kept apart, as with --no-transit-times."""
    outcomes: dict[str, list[Outcome]] = {"With times": [], "Without": []}
    for title, own in outcomes.items():
        print_header(title, "Who repeats", *SCORE_TITLES)
        for person_count in (750, 100, 25):
            for name, share in SHARES.items():
                own += (draws := link_market(person_count, share, use_times=title == "With times"))
                print_row(f"{person_count} people", name, *summarise_outcomes(draws))
    print_calibration(outcomes)
    print_header("A fifth repeat: --min-probability", *SCORE_TITLES)
    for probability in (0.2, 0.8, 0.95):
        print_row(str(probability), *summarise_outcomes(link_market(750, 0.2, min_probability=probability)))


def assumptions() -> None:
    """All of Market's test tracks, with times or tracks that are wrong."""
    (test, codes, table), rng = encode_market(), np.random.default_rng(SEEDS[0])
    tracks, linker = Tracks.from_samples(test.samples), TrackLinker(transit_times=table)
    shifts = {
        "Shuffled times": rng.permutation(tracks.start_times) - tracks.start_times,
        "Clocks up to an hour apart": rng.uniform(0, 3600, 6)[tracks.cameras],
        "A third of the tracks a day later": (rng.random(len(tracks)) < 1 / 3)
        * rng.normal(DAY_SECONDS, 3600, len(tracks)),
    }
    print_header("Market-1501", *SCORE_TITLES)
    for name, shift in shifts.items():
        shifted = [
            replace(s, time=s.time + own) for s, own in zip(test.samples, shift[tracks.sample_tracks], strict=True)
        ]
        print_row(name, *summarise_outcomes([link_codes(codes, shifted, linker)]))


def self_fitted() -> None:
    """The whole command, with --backbone."""
    test = encode_market()[0]
    print_header("Who repeats, of 750", "Precision", "Recall", "Count", "Estimate")
    for name in ("None", "A fifth"):
        for draw, rows in enumerate(draw_rows(test.samples, 750, SHARES[name])):
            samples, directory = [test.samples[row] for row in rows], SCRATCH / f"{name}{draw}"
            source = write_manifest(SCRATCH / "site.csv", hide_people(samples))
            estimate = link(source, directory, backbone=BACKBONES["OSNet, MSMT17"]).person_count.estimate
            scores = evaluate_people(directory, write_manifest(SCRATCH / "truth.csv", samples))
            shares = ["" if scores.recall is None else 100 * share for share in (scores.precision, scores.recall)]
            print_row(name, *shares, f"{scores.count_error:+.1%}", f"{estimate / 750 - 1:+.1%}")


def other_sites() -> None:
    """Sets that the classifiers never saw, with no times. The site model is fitted on each drawn site itself."""
    outcomes: dict[str, list[Outcome]] = {}
    print_header("Site", "Who repeats", *SCORE_TITLES)
    for site_name in ("PKU-Reid", "VIPeR"):
        data = extract_features(site_name, load_small_sites()[site_name], "omz-0277")
        for name, share in {"None": 0, "A fifth": 0.2, "Half": 0.5, "All": 1}.items():
            sites = [data.select_rows(rows) for rows in draw_rows(data.samples, 400, share)]
            draws = [link_codes(site.compute_codes(site.fit_encoders()), site.samples, TrackLinker()) for site in sites]
            outcomes.setdefault(site_name, []).extend(draws)
            print_row(site_name, name, *summarise_outcomes(draws))
    print_calibration(outcomes)


def video() -> None:
    """The whole command, with --backbone, beside average linkage of plain cosines at its best threshold."""
    samples = read_site(directory := crop_videos()).samples
    tracks = Tracks.from_samples(samples)
    print(f"The tracker's IDF1 is {compute_idf1(tracks, np.arange(len(tracks))):.1f}, with {len(tracks)} tracks.")
    print_header("Backbone", "Plain cosine, in hindsight", "IDF1", "People", "In several videos", "Cuts")
    for backbone in ("OSNet, MSMT17", "omz-0277"):
        tree = linkage(
            tracks.compute_means(extract_features("MOT15", samples, backbone).compute_codes()), "average", "cosine"
        )
        plain = max(compute_idf1(tracks, fcluster(tree, height, "distance")) for height in tree[::5, 2])
        result = link(directory, SCRATCH / backbone, backbone=BACKBONES[backbone])
        people, parts = result.links.people, result.view.tracks
        video_counts = np.bincount(np.unique(np.column_stack([people, parts.cameras]), axis=0)[:, 0])
        print_row(
            backbone,
            plain,
            compute_idf1(parts, people),
            len(video_counts),
            sum(video_counts > 1),
            len(parts) - len(tracks),
        )


def scale() -> None:
    """The whole command, on synthetic features. Each person passes four cameras, about a minute apart."""
    print_header("Tracks", "Cameras", "Seconds", "Peak GB", "F1")
    for track_count, camera_count in ((10_000, 8), (10_000, 1000), (100_000, 8)):
        rng, people, steps = np.random.default_rng(SEEDS[0]), np.arange(track_count) // 4, np.arange(track_count) % 4
        cameras = (rng.integers(camera_count, size=track_count // 4)[people] + steps) % camera_count
        features = rng.normal(size=(track_count // 4, 256))[people] + 0.5 * rng.normal(size=(track_count, 256))
        features += 0.3 * rng.normal(size=(camera_count, 256))[cameras]
        features = (features * np.arange(1, 257) ** -0.5).astype(np.float32)
        times = START_TIME + 5 * people + rng.normal(60, 5, track_count) * steps
        source, model, output = (
            SCRATCH / f"{name}{track_count}_{camera_count}" for name in ("features", "model", "links")
        )
        np.savez(source, features=features, camid=cameras, track=np.arange(track_count), time=times)
        training = [Sample(str(row), camid=str(cameras[row])) for row in range(4000)]
        fit_site(Source(training, features[:4000]), None).matcher.save(model)
        start_time = time.perf_counter()
        peak = run_process(*COMMAND, "link", f"{source}.npz", "--model", model, "--out", output)
        seconds = time.perf_counter() - start_time
        rows, numbers = np.loadtxt(output / "people.csv", int, delimiter=",", skiprows=1, usecols=(1, 2)).T
        print_row(
            f"{track_count:,}", f"{camera_count:,}", seconds, f"{peak:.2f}", 100 * score_links(numbers, people[rows]).f1
        )


if __name__ == "__main__":
    main(market, assumptions, self_fitted, other_sites, video, scale)
