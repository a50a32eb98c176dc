"""The first steps of a fit: from training samples to the bridge, the adapters and the features."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import count_pixels, l2_normalise, sample_indices
from cmae_reid.data.bridge import Bridge, create_nuisance_copy
from cmae_reid.data.degrade import MLR, validate_scales
from cmae_reid.data.samples import Source, map_images, measure_areas
from cmae_reid.errors import InputError
from cmae_reid.estimator.cross_validation import sample_identities
from cmae_reid.estimator.pairs import EncodedLabels, find_matching_pairs
from cmae_reid.estimator.training_set import TrainingSet, encode_domain_labels
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.matcher import extract_probe_features

log = logging.getLogger(__name__)

MAX_FEATURE_BYTES = 2 << 30  # If the features of all images would take more, a sample is used.
ADAPTER_IMAGE_COUNT = 500
STABILITY_IMAGE_COUNT = 100
PRECISION_IMAGE_COUNT = 32


@dataclass(frozen=True)
class TrainingImages:
    """The readable training images, with the (n,) number of pixels in each."""

    gallery: Source
    probes: Source
    gallery_areas: np.ndarray
    probe_areas: np.ndarray


@dataclass(frozen=True)
class TrainingFeatures:
    """A training set, with the samples and the extractor that it came from.

    Attributes:
        extractor: Includes its adapters. None for precomputed features.
        bridge: None if the bridge was given, so that new gallery images will have none.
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
    probes, probe_areas = measure_areas(probes, skip_unreadable)
    if len(gallery) < 2:
        raise InputError(f"Too few gallery images: {len(gallery)}. Give at least 2.")
    return TrainingImages(gallery, probes, gallery_areas, probe_areas)


def build_bridge(images: TrainingImages, scale: float | Sequence[float] | None = None) -> Bridge:
    """Return the rule that downscales a gallery image by `scale` or, by default, to the probes' sizes."""
    gallery_area, probe_areas = float(np.median(images.gallery_areas)), images.probe_areas.tolist()
    if scale is not None or not probe_areas:
        scales = validate_scales(MLR if scale is None else scale)
        rule = Bridge.from_scales(scales, images.probes.samples, gallery_area, probe_areas)
        factors = f"shrunk by {', '.join(f'{value:g}' for value in scales)}"
        summary = (
            "at its own size" if scales == (1,) else factors + (", as there are no probes" if scale is None else "")
        )
    else:
        rule = Bridge.from_probes(images.probes.samples, probe_areas)
        extremes = dict.fromkeys(f"{rule.get_scale(gallery_area, position):.1f}" for position in (1, 0))
        summary = f"shrunk to the probes' sizes, by about {' to '.join(extremes)}"
    log.info(f"Bridge: the gallery {summary}{', and JPEG-compressed like the probes' if rule.jpeg else ''}.")
    if rule.areas and rule.get_scale(gallery_area, 0) < 1.2:
        log.info("The probes are about as large as the gallery. If they were upscaled from smaller ones, give --scale.")
    return rule


def fit_adapters(extractor: Extractor, images: TrainingImages, bridge: Bridge, refine_steps: int = 0) -> Extractor:
    """Return the extractor with adapters in its backbone, if it has one, for the sizes of the small images."""
    check_refinement(extractor, refine_steps)
    if extractor.backbone is None:
        return extractor
    from cmae_reid.adapters import adapt  # It imports OpenVINO.

    indices = sample_indices(len(images.gallery), ADAPTER_IMAGE_COUNT)
    sharp_images = [images.gallery.samples[index].read() for index in indices]
    small_areas = images.probe_areas / bridge.enlargement
    if not len(small_areas):
        small_areas = np.array([count_pixels(bridge.apply_random(image)) for image in sharp_images])
    areas = [*images.gallery_areas.tolist(), *small_areas.tolist()]
    required_by = "--refine-steps" if refine_steps else None
    backbone = adapt(extractor.backbone, sharp_images, areas, bridge.apply_for_area, required_by=required_by)
    if refine_steps and not backbone.sets:
        log.warning("--refine-steps has no effect: no set of adapters reduced the validation error, so none was kept.")
    elif refine_steps:
        from cmae_reid.refinement import refine_adapters  # It imports torch.

        sharp = images.gallery.subset(np.flatnonzero(images.gallery_areas > backbone.sets[-1].limit))
        sharp_images = [sharp.samples[index].read() for index in sample_indices(len(sharp), tuning.REFINEMENT_IMAGES)]
        backbone = refine_adapters(backbone, sharp_images, bridge.apply_for_area, refine_steps)
    return extractor.with_backbone(backbone)


def check_refinement(extractor: Extractor | None, step_count: int) -> None:
    """Refuse gradient steps unless there is a backbone that torch can run."""
    backbone = extractor.backbone if extractor else None
    if step_count < 0:
        raise InputError(f"--refine-steps is {step_count}. Expected 0 or more.")
    if step_count and not (backbone and (backbone.module or backbone.checkpoint)):
        raise InputError("--refine-steps needs a backbone that torch can run: a checkpoint, a module, timm: or hf://.")


def lower_precision(extractor: Extractor, *sources: Source) -> Extractor:
    """Return the extractor with its backbone in bfloat16, if that is faster here and safe on these images."""
    if not getattr(extractor.backbone, "graph", None):
        return extractor
    assert extractor.backbone
    from cmae_reid.backbones.precision import can_lower_precision, select_precision  # It imports OpenVINO.

    if not can_lower_precision(extractor.backbone):
        return extractor
    images = []
    for source in sources:
        images += [source.samples[index].read() for index in sample_indices(len(source), PRECISION_IMAGE_COUNT)]
    return extractor.with_backbone(select_precision(extractor.backbone, images))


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
    """Return (images, versions, width): each image, its bridge and, `with_copies`, the bridge of a nuisance copy."""
    versions = [images, [rule.apply_random(image) for image in images]]
    if with_copies:
        versions.append([rule.apply_random(create_nuisance_copy(image)) for image in images])
    return np.stack([extractor(version) for version in versions], axis=1)


def _encode_labels(gallery: Source, probes: Source) -> tuple[EncodedLabels, EncodedLabels]:
    domains = gallery.samples, probes.samples
    pids = [[sample.pid for sample in samples] for samples in domains]
    camids = [[sample.camid for sample in samples] for samples in domains]
    tracks = [[sample.track for sample in samples] for samples in domains]
    return encode_domain_labels((len(gallery), len(probes)), pids, camids, tracks)


def _needs_nuisance_copies(gallery: Source, probes: Source, extractor: Extractor) -> bool:
    """Nuisance copies help descriptors where no real pair of one person's images is known, and harm them otherwise."""
    gallery_labels, probe_labels = _encode_labels(gallery, probes)
    paired_people = np.unique(
        gallery_labels.pids[find_matching_pairs(gallery_labels, probe_labels).gallery_weights > 0]
    )
    return bool(extractor.descriptors) and len(paired_people) < tuning.MIN_PEOPLE and not probe_labels.has_groups
