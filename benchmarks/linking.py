"""`fit --site` and `link`: python benchmarks/linking.py [PART...]

The parts on Market-1501 need CMAE_REID_MARKET. No fit is given an identity.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from common import BACKBONES, COMMAND, ROOT, SCRATCH, SEEDS, main, print_header, print_row, run_process
from market_site import START_TIME, compute_pairwise_f1, hide_people, load_market_site

from cmae_reid import CMAE, Matcher
from cmae_reid.backbones import load_backbone
from cmae_reid.data.datasets import list_viper_files
from cmae_reid.data.samples import Sample, Source, group_by_track, map_images
from cmae_reid.data.tracks import Tracks
from cmae_reid.data.trials import Trial
from cmae_reid.evaluation.protocol import CodeComparison, TransitComparison
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.linking import link_tracks
from cmae_reid.model.site_training import fit_site
from cmae_reid.model.training import FitOptions, fit_matchers

DAY_SECONDS = 86_400


@cache
def get_extractor(backbone: str) -> Extractor:
    return Extractor([], backbone=load_backbone(BACKBONES[backbone]), cache=FeatureCache())


def score_matcher(matcher: Matcher, probes: Sequence[Sample], gallery: Sequence[Sample], times: bool = False) -> list:
    """Return rank-1 and mAP."""
    comparison = CodeComparison(matcher.encode_probe(probes), matcher.encode_gallery(gallery))
    if times:
        comparison = TransitComparison(comparison, matcher, Trial([], [], gallery, probes))
    scores = comparison.compute_scores(probes, gallery)
    return [100 * scores.rank(1), 100 * scores.mean_ap]


def score_links(codes: np.ndarray, samples: Sequence[Sample], tracks: Tracks | None = None) -> list[float]:
    """Return F1 without and with transit times. `tracks` are those of the samples, with other times."""
    truth = Tracks.from_samples(samples)
    tracks = replace(tracks or truth, labels=np.full(len(truth), -1))
    links = [link_tracks(truth.compute_means(codes), tracks, use_times=use_times) for use_times in (False, True)]
    return [compute_pairwise_f1(item.people, truth.labels, truth.cameras) for item in links]


def switch_identities(samples: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    """Exchange the second halves of random pairs of one camera's tracks, so that a twentieth have two people."""
    samples, groups = list(samples), group_by_track(samples)
    eligible = [rows for rows in groups if len(rows) > 1]
    chosen = [eligible[index] for index in rng.permutation(len(eligible))[: len(groups) // 20]]
    chosen.sort(key=lambda rows: samples[rows[0]].camid)
    for first, second in zip(chosen[::2], chosen[1::2], strict=False):
        for own, other in ((first, second), (second, first)):
            if samples[own[0]].camid == samples[other[0]].camid:
                for row in own[len(own) // 2 :]:
                    samples[row] = replace(samples[row], track=samples[other[0]].track, time=samples[other[0]].time)
    return samples


@cache
def get_market_model() -> Matcher:
    """Fitted on all the training images, with the MSMT17 weights."""
    return fit_site(Source(hide_people(load_market_site()["train"])), get_extractor("OSNet, MSMT17")).matcher


def market() -> None:
    splits, extractor, rng = load_market_site(), get_extractor("OSNet, MSMT17"), np.random.default_rng(SEEDS[0])
    train, test = hide_people(splits["train"]), (splits["query"], splits["gallery"])
    start_time = time.perf_counter()
    map_images(extractor.backbone, train)
    extraction_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
    matcher = get_market_model()
    fit_seconds = time.perf_counter() - start_time
    print(f"Fit: {fit_seconds:.0f} s, {fit_seconds / extraction_seconds:.2f} times the plain embeddings' time.")

    def refit_encoders(samples: Sequence[Sample]) -> Matcher:
        """The images are the same, so the camera adapters and the features are reused."""
        return fit_site(Source(samples), matcher.extractor, FitOptions(adapt=False)).matcher

    print_header("Market-1501", "Rank-1", "mAP")
    print_row("Site model", *score_matcher(matcher, *test))
    print_row("With transit times", *score_matcher(matcher, *test, times=True))
    untracked = [replace(sample, track=None, time=None) for sample in train]
    print_row("Fitted with no tracks or times", *score_matcher(refit_encoders(untracked), *test))
    print_row("Fitted with switches", *score_matcher(refit_encoders(switch_identities(train, rng)), *test))

    samples = [sample for split in test for sample in split if sample.pid]
    codes, tracks = matcher.encode_images(samples), Tracks.from_samples(samples)
    shifts = {
        "True times": 0,
        "Shuffled": rng.permutation(tracks.start_times) - tracks.start_times,
        "Clocks up to an hour apart": rng.uniform(0, 3600, 6)[tracks.cameras],
        "A third a day later": (rng.random(len(tracks)) < 1 / 3) * rng.normal(DAY_SECONDS, 3600, len(tracks)),
    }
    print_header("Pairwise F1 across cameras", "Without transit times", "With")
    for name, shift in shifts.items():
        shifted = replace(tracks, start_times=tracks.start_times + shift, end_times=tracks.end_times + shift)
        print_row(name, *score_links(codes, samples, shifted))
    switched = switch_identities(samples, rng)
    first_pids = {sample.track: sample.pid for sample in samples}
    print_row("Switches", *score_links(codes, [replace(s, pid=first_pids[s.track]) for s in switched]))
    print_row("Plain cosine, rank-1 and mAP", *score_matcher(matcher.plain(), *test))


def never_worse_market() -> None:
    """On the test people with even numbers, with no distractors."""
    splits, rng = load_market_site(), np.random.default_rng(SEEDS[0])
    test = [[s for s in splits[name] if s.pid and int(s.pid[1:]) % 2 == 0] for name in ("query", "gallery")]
    train = splits["train"]
    people = rng.permutation(sorted({sample.pid for sample in train})).tolist()
    home_cameras = {train[row].pid: train[row].camid for row in rng.permutation(len(train))}
    fifty, fifth = set(people[:50]), set(people[::5])
    variants = {
        "All": train,
        "50 people": [sample for sample in train if sample.pid in fifty],
        "A fifth on several cameras": [s for s in train if s.pid in fifth or s.camid == home_cameras[s.pid]],
    }
    print_header("Backbone", "Training", "Plain rank-1", "Plain mAP", "Rank-1", "mAP")
    for backbone, names in (("OSNet, Market", list(variants)), ("OSNet, MSMT17", list(variants)[1:])):
        for name in names:
            matcher = fit_site(Source(hide_people(variants[name])), get_extractor(backbone)).matcher
            print_row(backbone, name, *score_matcher(matcher.plain(), *test), *score_matcher(matcher, *test))


def load_small_sites() -> dict[str, list[Sample]]:
    """Camera 1 gives the probes. One person's images on one camera are a track."""
    viper = [
        Sample(str(path), str(person), str(camera), str(person))
        for camera, paths in enumerate(list_viper_files(ROOT))
        for person, path in enumerate(paths)
    ]
    caviar = [
        Sample(str(path), path.stem[:4], str(int(int(path.stem[4:]) > 10)), path.stem[:4])
        for path in sorted(ROOT.glob("caviar/CAVIARa/*.png"))
    ]
    pku = [
        Sample(str(path), person, str(int(camera) - 1), person)
        for path in sorted(ROOT.glob("pku_reid/images/*.png"))
        for person, camera, _ in [path.stem.split("_")]
    ]
    return {"VIPeR": viper, "CAVIAR": caviar, "PKU-Reid": pku}


def split_people(samples: Sequence[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    people = np.random.default_rng(seed).permutation(sorted({sample.pid for sample in samples})).tolist()
    training = set(people[: len(people) // 2])
    return [s for s in samples if s.pid in training], [s for s in samples if s.pid not in training]


def never_worse_small() -> None:
    """Half of the people train. The last column links the other half's tracks."""
    print_header("Site", "Backbone", "Plain rank-1", "Plain mAP", "Rank-1", "mAP", "Plain F1", "F1")
    for name, samples in load_small_sites().items():
        train, test = split_people(samples, SEEDS[0])
        domains = [[sample for sample in test if sample.camid == camid] for camid in "10"]
        for backbone in BACKBONES:
            matcher = fit_site(Source(hide_people(train)), get_extractor(backbone)).matcher
            f1 = [score_links(model.encode_images(test), test)[0] for model in (matcher.plain(), matcher)]
            print_row(name, backbone, *score_matcher(matcher.plain(), *domains), *score_matcher(matcher, *domains), *f1)


def alternatives() -> None:
    """A site with and without the hand-made descriptors, and the fit of two domains, on two cameras' tracks."""
    models = "Site", "Site, with descriptors", "Two domains", "Two domains, `--portable`"
    print_header("Rank-1, OSNet, MSMT17", *models)
    for name, samples in load_small_sites().items():
        train, test = split_people(samples, SEEDS[0])
        gallery, probes = (Source([sample for sample in hide_people(train) if sample.camid == camid]) for camid in "01")
        portable = get_extractor("OSNet, MSMT17")
        fused = Extractor(backbone=portable.backbone, cache=portable.cache)
        matchers = [fit_site(Source(hide_people(train)), extractor).matcher for extractor in (portable, fused)]
        matchers += [fit_matchers(gallery, probes, extractor, [CMAE()])[0].matcher for extractor in (fused, portable)]
        domains = [[sample for sample in test if sample.camid == camid] for camid in "10"]
        print_row(name, *(score_matcher(matcher, *domains)[0] for matcher in matchers))


def scale() -> None:
    """The whole command, on synthetic features. Each person passes four of eight cameras, about a minute apart."""
    print_header("Tracks", "Seconds", "Peak GB", "F1")
    for track_count in (10_000, 100_000):
        rng, people = np.random.default_rng(SEEDS[0]), np.arange(track_count) // 4
        cameras = (rng.integers(8, size=track_count // 4)[people] + np.arange(track_count) % 4) % 8
        spectrum = np.arange(1, 257) ** -0.5
        features = rng.normal(size=(track_count // 4, 256))[people] + 0.5 * rng.normal(size=(track_count, 256))
        features = (spectrum * (features + 0.3 * rng.normal(size=(8, 256))[cameras])).astype(np.float32)
        times = START_TIME + 5 * people + rng.normal(60, 5, track_count) * (np.arange(track_count) % 4)
        source, model, output = (SCRATCH / f"{name}{track_count}" for name in ("features", "model", "links"))
        np.savez(source, features=features, camid=cameras, track=np.arange(track_count), time=times)
        training = [Sample(str(row), camid=str(cameras[row])) for row in range(4000)]
        fit_site(Source(training, features[:4000]), None).matcher.save(model)
        start_time = time.perf_counter()
        peak = run_process(*COMMAND, "link", f"{source}.npz", "--model", model, "--out", output)
        seconds = time.perf_counter() - start_time
        rows, numbers = np.loadtxt(output / "people.csv", int, delimiter=",", skiprows=1, usecols=(1, 2)).T
        print_row(f"{track_count:,}", seconds, f"{peak:.2f}", compute_pairwise_f1(numbers, people[rows], cameras[rows]))


if __name__ == "__main__":
    main(market, never_worse_market, never_worse_small, alternatives, scale)
