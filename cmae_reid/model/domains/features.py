"""Selects the training images of two domains, and extracts their features and those of the bridge."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import l2_normalise, sample_indices
from cmae_reid.data.bridge import Bridge, create_nuisance_copy
from cmae_reid.data.samples import Source, check_readable, map_images, measure_areas
from cmae_reid.estimator.cross_validation import sample_identities
from cmae_reid.estimator.pairs import EncodedLabels, find_matching_pairs
from cmae_reid.estimator.training_set import TrainingSet, encode_domain_labels
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.adaptation import TrainingImages
from cmae_reid.model.fit_options import MAX_FEATURE_BYTES
from cmae_reid.model.matcher import extract_probe_features

log = logging.getLogger(__name__)

MIN_GALLERY_IMAGES = 2
STABILITY_IMAGE_COUNT = 100


@dataclass(frozen=True)
class TrainingFeatures:
    """A training set, with the samples and the extractor that produced it.

    Attributes:
        extractor: Includes its adapters. None for precomputed features.
        bridge: None if the bridge was given, in which case new gallery images are encoded without one.
    """

    training: TrainingSet
    gallery: Source
    probes: Source
    extractor: Extractor | None = None
    bridge: Bridge | None = None

    @cached_property
    def backbone_stability(self) -> float:
        """The mean cosine between the centred embeddings of a gallery image and of its nuisance copy."""
        assert self.extractor and self.extractor.backbone
        backbone = self.extractor.backbone
        indices, width = sample_indices(len(self.gallery), STABILITY_IMAGE_COUNT), backbone.blocks[0]
        originals = self.training.gallery[indices][:, :width]
        samples = self.gallery.subset(indices).samples
        copies = map_images(lambda images: backbone(list(map(create_nuisance_copy, images)))[:, :width], samples)
        cosines = np.vecdot(
            l2_normalise(originals - originals.mean(axis=0)), l2_normalise(copies - copies.mean(axis=0))
        )
        return float(cosines.mean())


def select_training_images(
    gallery: Source, probes: Source, extractor: Extractor, skip_unreadable: bool = False
) -> TrainingImages:
    """Return the readable images, or a sample of them if their features would exceed MAX_FEATURE_BYTES."""
    set_count = 4 if _needs_nuisance_copies(gallery, probes, extractor) else 3
    max_row_count = MAX_FEATURE_BYTES // (4 * extractor.width)
    if (set_count - 1) * len(gallery) + len(probes) > max_row_count:
        kept = sample_identities(*_encode_labels(gallery, probes), np.random.default_rng(0), max_row_count // set_count)
        gallery, probes = gallery.subset(kept.gallery), probes.subset(kept.probe)
        log.info(f"Over the memory limit: sampling {len(gallery):,} gallery images and {len(probes):,} probes.")
    gallery, gallery_areas = measure_areas(gallery, skip_unreadable)
    check_gallery_size(gallery)
    probes, probe_areas = measure_areas(probes, skip_unreadable)
    return TrainingImages(gallery, probes, gallery_areas, probe_areas)


def check_gallery_size(gallery: Source) -> None:
    """Raise an `InputError` unless MIN_GALLERY_IMAGES of the images are readable."""
    check_readable(gallery, MIN_GALLERY_IMAGES, "gallery images")


def extract_training_features(
    gallery: Source,
    probes: Source,
    extractor: Extractor | None,
    bridge: Bridge | Source | None,
    scheduler: str | None = None,
) -> TrainingFeatures:
    """Return the (n, width) gallery and bridge features and the (m, width) probe features, with their labels.

    Args:
        bridge: The rule that makes the bridge, or its samples. For precomputed features, None uses the gallery's.
    """
    rule = bridge if isinstance(bridge, Bridge) else None
    sources = gallery, bridge if isinstance(bridge, Source) else gallery, probes
    features: list[object]
    if extractor is None:
        features = [source.features for source in sources]
    elif rule is None:
        features = [map_images(extractor, source.samples, scheduler=scheduler) for source in sources]
    else:
        extract_versions = partial(
            _extract_versions, extractor, rule, _needs_nuisance_copies(gallery, probes, extractor)
        )
        sharp, *bridges = map_images(extract_versions, gallery.samples, scheduler=scheduler).transpose(1, 0, 2)
        small = map_images(partial(extract_probe_features, extractor, rule), probes.samples, scheduler=scheduler)
        features = [sharp, bridges, small]

    training = TrainingSet.from_arrays(features[0], features[1], features[2], heights=extractor and extractor.heights)
    gallery_labels, probe_labels = _encode_labels(gallery, probes)
    training = replace(training, gallery_labels=gallery_labels, probe_labels=probe_labels)
    return TrainingFeatures(training, gallery, probes, extractor, rule)


def _extract_versions(extractor: Extractor, rule: Bridge, with_copies: bool, images: list[np.ndarray]) -> np.ndarray:
    """Return (images, versions, width): each image, its bridge and, `with_copies`, the bridge of a nuisance copy.

    Only the descriptors are computed on a nuisance copy. Its backbone columns repeat those of the bridge.
    """
    versions = [extractor(images), extractor([rule.apply_random(image) for image in images])]
    if with_copies:
        copies = [rule.apply_random(create_nuisance_copy(image)) for image in images]
        descriptors = extractor.with_backbone(None)
        versions.append(np.hstack([versions[1][:, : -descriptors.width], descriptors(copies)]))
    return np.stack(versions, axis=1)


def _encode_labels(gallery: Source, probes: Source) -> tuple[EncodedLabels, EncodedLabels]:
    domains = gallery.samples, probes.samples
    pids = [[sample.pid for sample in samples] for samples in domains]
    camids = [[sample.camid for sample in samples] for samples in domains]
    tracks = [[sample.track for sample in samples] for samples in domains]
    return encode_domain_labels((len(gallery), len(probes)), pids, camids, tracks)


def _needs_nuisance_copies(gallery: Source, probes: Source, extractor: Extractor) -> bool:
    """Return whether to augment with nuisance copies. They improve descriptors only without labels and tracks."""
    gallery_labels, probe_labels = _encode_labels(gallery, probes)
    paired_people = np.unique(
        gallery_labels.pids[find_matching_pairs(gallery_labels, probe_labels).gallery_weights > 0]
    )
    return (
        bool(extractor.descriptors)
        and len(paired_people) < tuning.MIN_PAIRED_IDENTITIES
        and not probe_labels.has_groups
    )
