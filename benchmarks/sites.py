"""A backbone with few labels or none: python benchmarks/sites.py [PART...]

Every model goes through the pipeline of `run`. A split's adapters need no labels, so its three models share them.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
from common import BACKBONES, ROOT, SEEDS, main, print_header, print_row

from cmae_reid import CMAE, Matcher
from cmae_reid.backbones import load_backbone
from cmae_reid.data.degrade import MLR
from cmae_reid.data.images import find_images
from cmae_reid.data.samples import Sample, Source
from cmae_reid.datasets.public import load_caviar, load_viper
from cmae_reid.datasets.trials import Trial, create_cross_resolution_benchmark, downscale_probes
from cmae_reid.evaluation.protocol import CodeComparison, encode_test_set, score_trial
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.adaptation import build_bridge, fit_adapters
from cmae_reid.model.domains.features import select_training_images
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions

LABELS = "none", "tracks", "all"
DRAWS = range(21, 26)
CACHE = FeatureCache()
backbone = cache(lambda name: load_backbone(BACKBONES[name]))


def list_pku_samples() -> list[list[Sample]]:
    """Cameras 1 and 2, with four orientations of each person."""
    paths = [path for path in find_images(ROOT / "pku_reid" / "images") if path.stem[-1] in "1357"]
    return [[Sample(str(path), path.name[:3], cam) for path in paths if path.name[4:6] == cam] for cam in ("01", "02")]


SETS = {
    "CAVIAR": lambda seed: load_caviar(ROOT, seed),
    "MLR-VIPeR": lambda seed: load_viper(ROOT, MLR, seed),
    "VIPeR, scale 8": lambda seed: load_viper(ROOT, [8], seed),
    "PKU-Reid, scale 6": lambda seed: create_cross_resolution_benchmark("", "", *list_pku_samples(), [6], seed),
}


def create_adapted_extractor(name: str, gallery: list[Sample], probes: list[Sample]) -> Extractor:
    """The descriptors beside this backbone, with adapters from these samples."""
    extractor = Extractor([], backbone=backbone(name), cache=CACHE)
    images = select_training_images(Source(gallery), Source(probes), extractor)
    return Extractor(backbone=fit_adapters(extractor, images, build_bridge(images)).backbone, cache=CACHE)


def fit_model(extractor: Extractor, trial: Trial) -> Matcher:
    return fit_matchers(
        Source(trial.train_gallery),
        Source(trial.train_probes),
        extractor,
        [CMAE()],
        FitOptions(adapt=False, calibrate=False),
    )[0].matcher


def encode_trial(matcher: Matcher, trial: Trial) -> CodeComparison:
    return encode_test_set({"": matcher}, Source(trial.gallery), Source(trial.probes))[""]


def compute_rank1(comparison: CodeComparison, trial: Trial) -> float:
    return score_trial(comparison, trial).metrics["rank1"]


def print_results_table(name: str, trials: int, labels: tuple[str, ...], seeds: tuple[int, ...] = SEEDS) -> None:
    scores = defaultdict(list)
    for trial in (SETS[name](seed).get_trial(number) for seed in seeds for number in range(trials)):
        both = create_adapted_extractor("omz-0277", trial.train_gallery, trial.train_probes)
        for features, extractor in (("alone", Extractor([], backbone=both.backbone, cache=CACHE)), ("both", both)):
            for known in labels:
                matcher = fit_model(extractor, trial.mask_labels(known))
                scores[features, known].append(compute_rank1(encode_trial(matcher, trial), trial))
        scores["plain"].append(compute_rank1(encode_trial(matcher.plain(), trial), trial))
    for features, title in (("both", "`--backbone`"), ("alone", "`--backbone --portable`")):
        means = (np.mean(scores[features, known]) if known in labels else "" for known in LABELS)
        print_row(name, len(scores["plain"]), title, np.mean(scores["plain"]), *means)


def far_camera() -> None:
    print_results_table("CAVIAR", 2, LABELS)


def shrunk() -> None:
    print_results_table("VIPeR, scale 8", 1, ("none", "all"))


def mixed_scales() -> None:
    print_results_table("MLR-VIPeR", 1, ("none", "all"))


def keep_fifth_matched(trial: Trial) -> Trial:
    """The gallery keeps the first five ninths of the training people, and the probes the last five ninths."""
    people = sorted({sample.pid for sample in trial.train_gallery})
    count = round(5 / 9 * len(people))
    gallery = [sample for sample in trial.train_gallery if sample.pid in people[:count]]
    probes = [sample for sample in trial.train_probes if sample.pid in people[-count:]]
    return replace(trial, train_gallery=gallery, train_probes=probes)


def compute_fusion_gain(extractor: Extractor, trial: Trial) -> list[float]:
    """The rank-1 of the fused model, of each part of its code, and of the plain backbone."""
    matcher = fit_model(extractor, trial)
    whole, split = encode_trial(matcher, trial), matcher.encoders.parts[0].encoders.dim
    parts = slice(None), slice(split), slice(split, None)
    scores = [compute_rank1(CodeComparison(whole.probes[:, part], whole.gallery[:, part]), trial) for part in parts]
    return [*scores, compute_rank1(encode_trial(matcher.plain(), trial), trial)]


def never_worse(names: tuple[str, ...] = tuple(SETS), draws: range = DRAWS) -> None:
    """The adapters come from a fifth of the people, who are in no draw. VIPeR's draws train on 120 people."""
    print_header(
        "Fused less the best part", "Backbone", *(f"{k}{m}" for k in LABELS for m in ("", ", a fifth matched"))
    )
    for name in names:
        first = SETS[name](0).get_trial(0)
        people = sorted({sample.pid for sample in first.train_gallery})
        surplus = set(people[: len(people) * 2 // 5])

        def select_other_people(
            samples: list[Sample], maximum: int | None = None, surplus: set = surplus
        ) -> list[Sample]:
            return [sample for sample in samples if sample.pid not in surplus][:maximum]

        for network in BACKBONES:
            domains = first.train_gallery, first.train_probes
            extractor = create_adapted_extractor(
                network, *([sample for sample in domain if sample.pid in surplus] for domain in domains)
            )
            scores = defaultdict(list)
            for draw in draws:
                whole, maximum = SETS[name](0).get_trial(draw), 120 if "VIPeR" in name else None
                train = (
                    select_other_people(whole.train_gallery, maximum),
                    select_other_people(whole.train_probes, maximum),
                )
                trial = Trial(*train, select_other_people(whole.gallery), select_other_people(whole.probes))
                for known in LABELS if "VIPeR" not in name else ("none", "all"):
                    scores[known, 1].append(compute_fusion_gain(extractor, trial.mask_labels(known)))
                    scores[known, 5].append(
                        compute_fusion_gain(extractor, keep_fifth_matched(trial).mask_labels(known))
                    )
            means = [np.mean(scores[cell], axis=0) if scores[cell] else None for cell in product(LABELS, (1, 5))]
            print_row(name, network, *("" if mean is None else f"{mean[0] - max(mean[1:]):+.1f}" for mean in means))


def newcomers() -> None:
    """40 of PKU-Reid's people are fitted on two of their probes and 34 are enrolled later. The other probes search."""
    print_header("PKU-Reid, scale 6, one gallery of 74", "Fitted people", "Newcomers")
    gallery, probes = list_pku_samples()
    scores = []
    for seed in SEEDS:
        small = downscale_probes(probes, [6], seed)
        people = np.random.default_rng(seed).permutation(sorted({sample.pid for sample in gallery}))[:40]
        trial = Trial(
            *([sample for sample in domain if sample.pid in people] for domain in (gallery, small[::2])),
            gallery,
            small[1::2],
        )
        first = score_trial(encode_trial(fit_model(Extractor(cache=CACHE), trial), trial), trial).ranks == 1
        in_training = np.isin([sample.pid for sample in trial.probes], people)
        scores.append([100 * first[in_training].mean(), 100 * first[~in_training].mean()])
    print_row("Rank-1", *np.mean(scores, axis=0))


if __name__ == "__main__":
    print_header("Rank-1 with `omz-0277`", "Splits", "Model", "Plain cosine", "No labels", "Tracks", "Labels")
    main(far_camera, shrunk, mixed_scales, newcomers, never_worse)
