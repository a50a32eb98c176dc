"""Train the linker's classifiers, and write cmae_reid/linking/weights: python benchmarks/train_linker.py

It needs CMAE_REID_MARKET. The sites are drawn from the training people of Market-1501 and CUHK03, from CAVIAR, and from
drawn and Gaussian people. A site model's fit needs a linker, so the first round trains on plain features alone. The
count's classifier also learns from sites under a backbone that was trained with `--epochs` on other people.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from common import BACKBONES
from market_site import hide_people, load_market_site
from simulated_sites import (
    DAY_SECONDS,
    Pool,
    Site,
    draw_dominated_site,
    draw_gaussian_pool,
    draw_log_uniform,
    draw_site,
    draw_two_camera_site,
    draw_video_site,
)
from site_features import (
    LabelledFeatures,
    extract_features,
    get_extractor,
    load_cuhk03_features,
    load_market_features,
    load_small_sites,
)

from cmae_reid import Matcher, linking
from cmae_reid.arrays import l2_normalise
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.samples import Sample, Source, group_by_track
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.data.tracks import Tracks
from cmae_reid.features.extractor import Extractor
from cmae_reid.linking.assignments import assign_tracks
from cmae_reid.linking.classifier import Classifier, Features, load_classifier, stack_features
from cmae_reid.linking.dendrogram import Dendrogram
from cmae_reid.linking.frequent_people import describe_clusters, list_dense_clusters
from cmae_reid.linking.merging import Merges, classify_delayed_merges, merge_by_appearance, merge_with_delays
from cmae_reid.linking.metrics import find_right_assignments
from cmae_reid.linking.track_codes import TrackCodes
from cmae_reid.linking.transit_times import TransitTimes, fit_transit_times
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site.fit import fit_site
from cmae_reid.model.site.self_training import fit_site_encoders
from cmae_reid.paths import get_cache_directory

WEIGHTS_DIRECTORY = Path(linking.__file__).parent / "weights"
# The kind of site that each seed gives.
SITE_KINDS = ["ordinary"] * 3000 + ["tiny"] * 1000 + ["video"] * 800 + ["dominated"] * 500 + ["two cameras"] * 400
FIRST_ROUND_SITES, SELF_FITTED_SHARE, GAUSSIAN_SHARE = 400, 0.2, 0.15
PERSON_RANGES = (1, 15), (8, 80), (8, 80), (40, 300), (200, 900)
TINY_PERSON_RANGE = 1, 5
TRAINED_SITE_COUNT, TRAINED_EPOCHS = 400, 6
MAX_SITE_ROWS = 200  # Of each site, so that large sites do not decide everything.
MAX_OUTLIERS = 2  # The most tracks of other people in a dense cluster that counts as one person.
HIDDEN_SIZES, STEP_COUNT, BATCH_SIZE = (48, 24), 6000, 1024


@dataclass(frozen=True)
class EncodedSite:
    codes: TrackCodes
    tracks: Tracks
    people: np.ndarray
    transit_times: TransitTimes | None


Examples = tuple[Features, np.ndarray, np.ndarray]
"""One site's features, and the (rows,) targets and weights."""


def load_feature_sets() -> list[tuple[LabelledFeatures, float]]:
    """Return each set of training people, and its weight among the sites."""
    train = load_market_site()["train"]
    some = [train[row] for rows in group_by_track(train) if int(train[rows[0]].pid[1:]) < 700 for row in rows[:3]]
    views = [(person, camera, shot) for person in range(150) for camera in range(3) for shot in range(3)]
    drawn = [Sample("", str(person), str(camera), str(person)) for person, camera, _ in views]
    extractor = Extractor(["stripes"])
    images = [draw_pedestrian(person, 6 * camera + 2 * shot + camera % 2, seed=100) for person, camera, shot in views]
    return [
        (load_market_features("train"), 8),
        *[(extract_features("Market-1501 part", some, name), 3 if "omz" in name else 1) for name in BACKBONES],
        *[(extract_features("CAVIAR", load_small_sites()["CAVIAR"], name), 0.7) for name in BACKBONES],
        (load_cuhk03_features("high", True), 3),
        (load_cuhk03_features("low_mixed", True), 1),
        (LabelledFeatures(drawn, extractor(images), extractor.blocks, has_embedding=False), 0.7),
    ]


def create_pools(data: LabelledFeatures, uses_fits: bool) -> list[Pool]:
    """Return plain codes and, with `uses_fits`, codes under site models that were fitted on other people."""
    pools = [Pool(data.compute_codes(), Tracks.from_samples(data.samples))]
    rng, pids = np.random.default_rng(0), sorted({sample.pid for sample in data.samples})
    for share in (0.15, 0.35, 0.6) if uses_fits else ():
        fitted_pids = set(rng.choice(pids, round(share * len(pids)), replace=False).tolist())
        fitted, held_out = data.select_people(fitted_pids), data.select_people(set(pids) - fitted_pids)
        labelled = Tracks.from_samples(fitted.samples)
        table = fit_transit_times(labelled.labels, labelled)
        pools.append(Pool(held_out.compute_codes(fitted.fit_encoders()), Tracks.from_samples(held_out.samples), table))
    return pools


@dataclass(frozen=True)
class TrainingSet:
    """Features, the pools of their codes with the plain ones first, and their weight among the sites."""

    data: LabelledFeatures
    pools: list[Pool]
    weight: float


def draw_encoded_site(training_sets: Sequence[TrainingSet], seed: int) -> EncodedSite:
    """Return a site under plain features, under a model of other people, or under a model fitted on the site itself."""
    rng, weights = np.random.default_rng(seed), np.array([item.weight for item in training_sets])
    if SITE_KINDS[seed] == "dominated":
        site = draw_dominated_site(rng)
        return _encode_site(site, site.rows, site.transit_times)
    chosen, kind = training_sets[rng.choice(len(weights), p=weights / weights.sum())], rng.random()
    bounds = PERSON_RANGES[rng.integers(len(PERSON_RANGES))] if SITE_KINDS[seed] == "ordinary" else TINY_PERSON_RANGE
    person_count = int(draw_log_uniform(rng, *bounds))
    pool = chosen.pools[rng.integers(len(chosen.pools))]
    draw_special_site = {"video": draw_video_site, "two cameras": draw_two_camera_site}.get(SITE_KINDS[seed])
    is_self_fitted = len(chosen.pools) > 1 and kind < SELF_FITTED_SHARE * (2 if draw_special_site else 1)
    if is_self_fitted:
        pool = Pool(chosen.data.features, chosen.pools[0].tracks)
    elif kind > 1 - GAUSSIAN_SHARE and not draw_special_site:
        person_count *= rng.choice([1, 5], p=[0.95, 0.05])
        pool = draw_gaussian_pool(rng, person_count + 2)
    site = draw_special_site(pool, rng) if draw_special_site else draw_site(pool, person_count, rng)
    codes, table = site.rows.astype(np.float32), site.transit_times
    if is_self_fitted:
        fit = fit_site_encoders(codes, chosen.data.blocks, site.tracks, has_embedding=chosen.data.has_embedding)
        codes, table = fit.encoders.project_features(codes, site.tracks.sample_cameras), fit.transit_times
    return _encode_site(site, codes, table)


def create_trained_pool() -> Pool:
    """Return the codes of Market-1501's odd training people, under a model that was trained on the even ones."""
    even, odd = ([s for s in load_market_site()["train"] if int(s.pid[1:]) % 2 == parity] for parity in (0, 1))
    path, extractor = get_cache_directory() / "benchmarks" / "Market-1501 even.cmae", get_extractor("OSNet, MSMT17")
    if not path.exists():
        fit_site(Source(hide_people(even)), extractor, FitOptions(epochs=TRAINED_EPOCHS)).matcher.save(path)
    matcher = Matcher.load(path)
    assert matcher.extractor.backbone.size != extractor.backbone.size, "The fit kept the original backbone."
    return Pool(np.asarray(matcher.encode_images(odd)), Tracks.from_samples(odd), matcher.transit_times)


def draw_trained_site(pool: Pool, seed: int) -> EncodedSite:
    rng = np.random.default_rng(seed)
    site = draw_site(pool, int(draw_log_uniform(rng, *PERSON_RANGES[rng.integers(len(PERSON_RANGES))])), rng)
    return delay_some_tracks(_encode_site(site, site.rows.astype(np.float32), site.transit_times), seed)


def _encode_site(site: Site, codes: np.ndarray, table: TransitTimes | None) -> EncodedSite:
    means, crop_counts = site.tracks.compute_means(l2_normalise(codes)), np.bincount(site.tracks.sample_tracks)
    return EncodedSite(TrackCodes.from_means(means, crop_counts), site.tracks, site.people, table)


def delay_some_tracks(site: EncodedSite, seed: int) -> EncodedSite:
    """On a third of the sites, move a few tracks by hours or a day, as when a regular returns."""
    rng, tracks = np.random.default_rng([seed, 1]), site.tracks
    share = draw_log_uniform(rng, 0.005, 0.15) * (rng.random() < 1 / 3)
    delays = (rng.random(len(tracks)) < share) * rng.choice([DAY_SECONDS // 6, DAY_SECONDS], len(tracks))
    return replace(
        site, tracks=replace(tracks, start_times=tracks.start_times + delays, end_times=tracks.end_times + delays)
    )


def label_merges(tree: Dendrogram, people: np.ndarray) -> np.ndarray:
    """Return (merges,): whether the two sides have a most frequent true person in common."""
    counts, labels = [{person: 1} for person in people.tolist()], []
    for smaller, larger in tree.children:
        sides = counts[smaller], counts[larger]
        maxima = [max(side.values()) for side in sides]
        labels.append(any([count, sides[1].get(person)] == maxima for person, count in sides[0].items()))
        for person, count in sides[0].items():
            sides[1][person] = sides[1].get(person, 0) + count
        counts.append(sides[1])
    return np.array(labels, float)


def stack_examples(examples: Sequence[Examples], names: list[str]) -> np.ndarray:
    """Return some rows of each site, with the features in `names`, the target and the weight as columns."""
    rng, parts = np.random.default_rng(0), []
    for features, targets, weights in examples:
        rows = rng.permutation(len(targets))[:MAX_SITE_ROWS]
        weights = weights / max(len(rows), 4) ** 0.5
        parts.append(np.column_stack([stack_features(features, names), targets, weights])[rows])
    return np.concatenate(parts, dtype=np.float32)


def train_classifier(name: str, examples: Sequence[Examples], initial: Classifier | None = None) -> None:
    """Minimise the cross-entropy, or the count's Poisson loss, and write the weights.

    An `initial` classifier is fine-tuned, at a lower rate and with no regularisation.
    """
    names = list(examples[0][0])
    table = stack_examples(examples, names)
    bounds = np.quantile(table[:, :-2], [0.0005, 0.9995], axis=0).round(4) + np.array([[0], [1e-3]])
    bounds = initial.bounds.astype(float) if initial else bounds
    inputs = (table[:, :-2].clip(*bounds) - bounds[0]) / (bounds[1] - bounds[0])
    mean, deviation = inputs.mean(axis=0), inputs.std(axis=0) + 0.02
    inputs, (targets, weights) = torch.tensor((inputs - mean) / deviation).float(), torch.tensor(table[:, -2:].T)

    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for sizes in zip((len(names), *HIDDEN_SIZES), (*HIDDEN_SIZES, 1), strict=True)]
    if initial:
        first, *others = initial.layers
        first = np.vstack([first[:-1] * deviation[:, None], first[-1] + mean @ first[:-1]])
        for layer, matrix in zip(layers, (first, *others), strict=True):
            layer.load_state_dict({"weight": torch.tensor(matrix[:-1].T), "bias": torch.tensor(matrix[-1])})
    peak_rate, weight_decay, noise = (0.001, 0, 0) if initial else (0.01, 0.2, 0.05)
    network = torch.nn.Sequential(*[module for layer in layers for module in (layer, torch.nn.ReLU())][:-1])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peak_rate, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        rows = torch.randint(len(inputs), (BATCH_SIZE,))
        logits = network(inputs[rows] + noise * torch.randn(BATCH_SIZE, len(names)))[:, 0]
        losses = (logits.exp() if name == "count" else torch.nn.functional.softplus(logits)) - targets[rows] * logits
        optimiser.zero_grad()
        (losses @ weights[rows] / weights[rows].sum()).backward()
        optimiser.step()
        schedule.step()

    matrices = [torch.vstack([layer.weight.T, layer.bias]).detach().double().numpy() for layer in layers]
    matrices[0][:-1] /= deviation[:, None]
    matrices[0][-1] -= mean @ matrices[0][:-1]
    state = {
        "names": names,
        "bounds": bounds.round(4).tolist(),
        "layers": [item.round(4).tolist() for item in matrices],
    }
    (WEIGHTS_DIRECTORY / f"{name}.json").write_text(json.dumps(state, separators=(",", ":")) + "\n")
    load_classifier.cache_clear()
    print(f"{name}: {len(table):,} examples from {len(examples):,} sites", flush=True)


def merge_again(site: EncodedSite, first_pass: Merges) -> Merges:
    probabilities = load_classifier("appearance").predict_probabilities(first_pass.features)
    return merge_with_delays(
        site.codes, site.tracks, Constraints(), first_pass, probabilities, site.transit_times, True
    )


def create_count_examples(site: EncodedSite, second_pass: Merges) -> Examples:
    cut = assign_tracks(second_pass, classify_delayed_merges(second_pass), 0.5)
    return cut.features, cut.sizes / np.bincount(site.people)[site.people], 1 / cut.sizes


def train_linker(sites: Sequence[EncodedSite]) -> list[Examples]:
    """Train each classifier on what those before it give, and return the count's examples."""
    rng, examples = np.random.default_rng(0), defaultdict(list)
    for site in sites:
        if clusters := list_dense_clusters(site.codes.codes):
            outliers = np.array([len(c.members) - np.bincount(site.people[c.members]).max() for c in clusters])
            features = describe_clusters(site.codes, site.tracks, clusters)
            examples["frequent"].append((features, outliers <= MAX_OUTLIERS, np.ones(len(clusters))))
    train_classifier("frequent", examples["frequent"])

    passes = [merge_by_appearance(site.codes, site.tracks, Constraints()) for site in sites]
    for name in ("appearance", "merge"):
        for index, site in enumerate(sites):
            if name == "merge":
                passes[index] = merge_again(site, passes[index])
            labels = label_merges(passes[index].tree, site.people)
            examples[name].append((passes[index].features, labels, np.ones(len(labels))))
        train_classifier(name, examples[name])

    for site, merges in zip(sites, passes, strict=True):
        examples["count"].append(create_count_examples(site, merges))
        min_probability = rng.uniform(0.05, 0.99) if rng.random() < 0.4 else 0.5
        cut = assign_tracks(merges, classify_delayed_merges(merges), min_probability)
        examples["assignment"].append(
            (cut.features, find_right_assignments(cut.people, site.people), np.ones(len(cut.people)))
        )
    train_classifier("assignment", examples["assignment"])
    train_classifier("count", examples["count"])
    return examples["count"]


def fine_tune_count(examples: list[Examples]) -> None:
    """Extend the count's classifier to sites under a trained backbone, whose fit needs the other classifiers.

    The targets of `examples` become its present outputs, so that it changes little on those sites.
    """
    pool, classifier = create_trained_pool(), load_classifier("count")
    examples = [(features, np.exp(classifier.compute_logits(features)), weights) for features, _, weights in examples]
    for seed in range(len(SITE_KINDS), len(SITE_KINDS) + TRAINED_SITE_COUNT):
        site = draw_trained_site(pool, seed)
        first_pass = merge_by_appearance(site.codes, site.tracks, Constraints())
        examples.append(create_count_examples(site, merge_again(site, first_pass)))
    train_classifier("count", examples, classifier)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    feature_sets = load_feature_sets()
    for site_count, uses_fits in ((FIRST_ROUND_SITES, False), (len(SITE_KINDS), True)):
        sets = [TrainingSet(data, create_pools(data, uses_fits), weight) for data, weight in feature_sets]
        sites = [delay_some_tracks(draw_encoded_site(sets, seed), seed) for seed in range(site_count)]
        count_examples = train_linker(sites)
    fine_tune_count(count_examples)
