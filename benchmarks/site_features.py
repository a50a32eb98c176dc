"""Labelled sites as features, which are extracted once and kept in the package's cache directory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from common import BACKBONES, ROOT, load_cuhk03
from market_site import hide_people, load_market_site

from cmae_reid import tuning
from cmae_reid.arrays import l2_normalise
from cmae_reid.backbones import load_backbone
from cmae_reid.data.samples import CameraFunction, Sample, Source, map_images
from cmae_reid.data.tracks import Tracks
from cmae_reid.datasets.public import list_viper_files
from cmae_reid.estimator.site_encoders import SiteEncoders
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.matcher import Matcher
from cmae_reid.model.site.fit import fit_site
from cmae_reid.model.site.self_training import fit_site_encoders
from cmae_reid.paths import get_cache_directory


@dataclass(frozen=True)
class LabelledFeatures:
    """(samples, width) `features`, whose first block is a network's embedding if `has_embedding`."""

    samples: Sequence[Sample]
    features: np.ndarray
    blocks: list[int]
    has_embedding: bool = True

    def select_rows(self, rows: np.ndarray) -> LabelledFeatures:
        return replace(self, samples=[self.samples[row] for row in rows], features=self.features[rows])

    def select_people(self, pids: set[str | None]) -> LabelledFeatures:
        return self.select_rows(np.flatnonzero([sample.pid in pids for sample in self.samples]))

    def fit_encoders(self, tracks: Tracks | None = None) -> SiteEncoders:
        """Fit a site model, with no identities."""
        tracks = tracks or Tracks.from_samples(hide_people(self.samples))
        return fit_site_encoders(self.features, self.blocks, tracks, has_embedding=self.has_embedding).encoders

    def compute_codes(self, encoders: SiteEncoders | None = None) -> np.ndarray:
        """Return the (samples, dim) codes of a site model or, without one, of the plain backbone."""
        if encoders is None:
            return l2_normalise(self.features[:, : self.blocks[0] if self.has_embedding else None])
        cameras = encoders.find_cameras([sample.camid for sample in self.samples])
        return l2_normalise(encoders.project_features(self.features, cameras))


@cache
def get_extractor(backbone: str) -> Extractor:
    return Extractor([], backbone=load_backbone(BACKBONES[backbone]), cache=FeatureCache())


@cache
def get_market_model() -> Matcher:
    """Fitted on all the training images, with the MSMT17 weights."""
    return fit_site(Source(hide_people(load_market_site()["train"])), get_extractor("OSNet, MSMT17")).matcher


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


def extract_once(name: str, samples: Sequence[Sample], get_site_extractor: Callable[[], Extractor]) -> LabelledFeatures:
    path = get_cache_directory() / "benchmarks" / f"{name}.npz"
    if not path.exists():
        extractor, camids = get_site_extractor(), sorted({sample.camid or "" for sample in samples})

        def extract_batch(images: list[np.ndarray], batch_camids: list[str | None]) -> np.ndarray:
            return extractor(images, cameras=np.searchsorted(camids, batch_camids))

        features = map_images(CameraFunction(extract_batch, extractor.batch_size), samples)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, features=features, blocks=extractor.blocks)
    with np.load(path) as saved:
        return LabelledFeatures(samples, saved["features"], saved["blocks"].tolist())


def extract_features(name: str, samples: Sequence[Sample], backbone: str) -> LabelledFeatures:
    """Return the embedding and the stripes, with no adapters."""

    def get_site_extractor() -> Extractor:
        plain = get_extractor(backbone)
        return plain.with_backbone(plain.backbone.with_stripes(tuning.SITE_STRIPES))

    return extract_once(f"{name}, {backbone}", samples, get_site_extractor)


@cache
def load_market_features(split: str) -> LabelledFeatures:
    """Return "train" or "test", with the distractors, as `get_market_model` extracts them."""
    splits = load_market_site()
    samples = splits["train"] if split == "train" else splits["query"] + splits["gallery"]
    return extract_once(f"Market-1501 {split}", samples, lambda: get_market_model().extractor)


def fit_matcher(site: LabelledFeatures) -> Matcher:
    fitted = fit_site_encoders(site.features, site.blocks, Tracks.from_samples(hide_people(site.samples)))
    return Matcher(fitted.encoders, transit_times=fitted.transit_times)


@cache
def load_market() -> tuple[LabelledFeatures, Matcher]:
    """Return the labelled test images, and a model that takes their features."""
    test = load_market_features("test")
    test = test.select_rows(np.flatnonzero([sample.pid is not None for sample in test.samples]))
    return test, fit_matcher(load_market_features("train"))


def load_cuhk03_features(resolution: str, is_train: bool) -> LabelledFeatures:
    """One person's images on one camera are a track."""
    data = load_cuhk03()
    rows = np.flatnonzero(data.train == is_train)
    samples = [Sample(str(row), str(data.pid[row]), str(data.camid[row]), str(data.pid[row])) for row in rows]
    return LabelledFeatures(samples, getattr(data, resolution)[rows], [512])
