"""`fit --site`: python benchmarks/site_fit.py [PART...]

The parts on Market-1501 need CMAE_REID_MARKET. No fit is given an identity.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from common import BACKBONES, SEEDS, main, print_header, print_row
from market_site import hide_people, load_market_site, switch_identities
from site_features import get_extractor, get_market_model, load_small_sites

from cmae_reid import CMAE, Matcher
from cmae_reid.data.samples import Sample, Source, map_images
from cmae_reid.datasets.trials import Trial
from cmae_reid.evaluation.protocol import CodeComparison, TransitComparison
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site.fit import fit_site


def score_matcher(matcher: Matcher, probes: Sequence[Sample], gallery: Sequence[Sample], times: bool = False) -> list:
    """Return rank-1 and mAP."""
    comparison = CodeComparison(matcher.encode_probe(probes), matcher.encode_gallery(gallery))
    if times:
        comparison = TransitComparison(comparison, matcher, Trial([], [], gallery, probes))
    scores = comparison.compute_scores(probes, gallery)
    return [100 * scores.rank(1), 100 * scores.mean_ap]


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
    print_row("Plain cosine", *score_matcher(matcher.plain(), *test))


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


def split_people(samples: Sequence[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    people = np.random.default_rng(seed).permutation(sorted({sample.pid for sample in samples})).tolist()
    training = set(people[: len(people) // 2])
    return [s for s in samples if s.pid in training], [s for s in samples if s.pid not in training]


def never_worse_small() -> None:
    """Half of the people train."""
    print_header("Site", "Backbone", "Plain rank-1", "Plain mAP", "Rank-1", "mAP")
    for name, samples in load_small_sites().items():
        train, test = split_people(samples, SEEDS[0])
        domains = [[sample for sample in test if sample.camid == camid] for camid in "10"]
        for backbone in BACKBONES:
            matcher = fit_site(Source(hide_people(train)), get_extractor(backbone)).matcher
            print_row(name, backbone, *score_matcher(matcher.plain(), *domains), *score_matcher(matcher, *domains))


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


if __name__ == "__main__":
    main(market, never_worse_market, never_worse_small, alternatives)
