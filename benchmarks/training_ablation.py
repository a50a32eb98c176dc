"""The ingredients of `--epochs`, removed one at a time: python benchmarks/training_ablation.py [VARIANT...]

It needs CMAE_REID_MARKET. Each run trains on the even training people, from the closed form's links. It is scored on
a quarter of the test people, by the whitening of the trained features, with no adapters, camera maps or hub penalty.
EPOCHS in the environment changes the number of epochs.
"""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import numpy as np
from common import print_header, print_row
from market_site import hide_people, load_market_site
from site_features import get_extractor, load_market_features

from cmae_reid import evaluate, tuning
from cmae_reid.arrays import compute_group_means, l2_normalise
from cmae_reid.backbones import Backbone
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.samples import Source, map_images
from cmae_reid.data.tracks import Tracks
from cmae_reid.estimator.site_encoders import CameraNormaliser
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site import solver
from cmae_reid.model.site.self_training import ReducedFeatures, fit_site_encoders
from cmae_reid.model.site.training import batches, loop, loss, trainer
from cmae_reid.model.site.training.network import resize_backbone

EPOCHS, SIZE = int(os.environ.get("EPOCHS", 2)), (128, 64)


@dataclass(frozen=True)
class Variant:
    """A run in which `change` patches the training code."""

    title: str
    change: AbstractContextManager = field(default_factory=nullcontext)
    stripes: int = tuning.SITE_STRIPES
    seed: int = 0
    use_times: bool = True


def create_random_whitening(rows: np.ndarray, _: np.ndarray, __: np.ndarray, dim: int) -> np.ndarray:
    return solver.create_random_projection(rows.shape[1], dim)


VARIANTS = {
    "recipe": Variant("The recipe"),
    "seed_1": Variant("Seed 1", seed=1),
    "relinking": Variant("No linking during training", patch.object(loop, "RELINK_SHARES", ())),
    "whitening": Variant("A random initial projection", patch.object(solver, "fit_whitening", create_random_whitening)),
    "projection": Variant("A fixed projection", patch.object(trainer, "PROJECTION_RATE", 0)),
    "proxies": Variant("Fixed proxies", patch.object(loss, "PROXY_UPDATE_RATE", 0)),
    "flips": Variant("No flips or shifts", patch.object(batches, "flip_and_shift", lambda image, *_: image)),
    "erasing": Variant("No erasing", patch.object(batches, "ERASE_PROBABILITY", 0)),
    "stripes": Variant("No stripes in the loss", stripes=0),
    "embedding_loss": Variant("No loss on the plain embedding", patch.object(trainer, "EMBEDDING_LOSS_WEIGHT", 0)),
    "seed_2": Variant("Seed 2", seed=2),
    "untimed": Variant("The recipe, without times", use_times=False),
}


@cache
def load_training_site(use_times: bool) -> tuple[Source, trainer.TrainingSite]:
    train = load_market_features("train")
    train = train.select_people({sample.pid for sample in train.samples if int(sample.pid[1:]) % 2 == 0})
    samples = hide_people(train.samples)
    tracks = Tracks.from_samples(samples)
    people = fit_site_encoders(train.features, train.blocks, tracks, use_times=use_times).people
    is_held_out = np.zeros(len(tracks), bool)
    return Source(samples), trainer.TrainingSite(tracks, Constraints(), use_times, people, is_held_out)


def fit_projection(backbone: Backbone, use_times: bool) -> tuple[CameraNormaliser, np.ndarray]:
    """Return the camera means of the training site's features, and their whitening by its linked people."""
    source, site = load_training_site(use_times)
    features, cameras = map_images(backbone, source.samples), site.tracks.sample_cameras
    normaliser = CameraNormaliser(compute_group_means(features, cameras), list(backbone.blocks))
    reduced = ReducedFeatures.from_features(features, normaliser, cameras)
    people = site.people[site.tracks.sample_tracks]
    whitening = solver.fit_whitening(
        reduced.rows, reduced.total_scatter, people, tuning.SITE_DIM, tuning.TRAINED_FLATTENING
    )
    return normaliser, reduced.basis @ whitening


def score_backbone(backbone: Backbone, use_times: bool) -> list[float]:
    """Return rank-1 and mAP of the whitened features, and then of the plain embedding."""
    normaliser, projection = fit_projection(backbone, use_times)
    splits = load_market_site()
    probes, gallery = ([s for s in splits[name] if s.pid and int(s.pid[1:]) % 4 == 1] for name in ("query", "gallery"))
    test, features = Tracks.from_samples(probes + gallery), map_images(backbone, probes + gallery)
    cameras, pids = test.sample_cameras, test.labels[test.sample_tracks]
    cells = []
    for codes in (normaliser(features, cameras) @ projection, features[:, : backbone.blocks[0]]):
        parts = [part for rows in (l2_normalise(codes), pids, cameras) for part in np.split(rows, [len(probes)])]
        scores = evaluate(*parts)
        cells += [100 * scores.rank(1), 100 * scores.mean_ap]
    return cells


def run_variant(variant: Variant) -> None:
    source, site = load_training_site(variant.use_times)
    backbone = resize_backbone(get_extractor("OSNet, MSMT17").backbone.with_stripes(variant.stripes), SIZE, True)
    with variant.change:
        trained, snapshot_path = loop.train_backbone(
            backbone, source, site, FitOptions(epochs=EPOCHS, seed=variant.seed)
        )
    snapshot_path.unlink()
    print_row(variant.title, *score_backbone(trained.with_stripes(tuning.SITE_STRIPES), variant.use_times))


if __name__ == "__main__":
    print_header("Variant", "Rank-1", "mAP", "Plain embedding's rank-1", "mAP")
    for name in sys.argv[1:] or VARIANTS:
        run_variant(VARIANTS[name])
