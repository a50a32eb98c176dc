"""The backbone steps that both fits share: build the bridge, fit the adapters and select the precision."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import count_pixels, sample_indices
from cmae_reid.data.bridge import Bridge
from cmae_reid.data.degrade import MLR, validate_scales
from cmae_reid.data.samples import Source
from cmae_reid.errors import InputError, format_option
from cmae_reid.features.extractor import Extractor

log = logging.getLogger(__name__)

ADAPTER_IMAGE_COUNT = 500
PRECISION_IMAGE_COUNT = 32


@dataclass(frozen=True)
class TrainingImages:
    """The readable training images, with the (n,) number of pixels in each."""

    gallery: Source
    probes: Source
    gallery_areas: np.ndarray
    probe_areas: np.ndarray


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
        log.info(
            "The probes are about as large as the gallery. If they were upscaled from smaller ones, give "
            f"{format_option('scale')}."
        )
    return rule


def fit_adapters(extractor: Extractor, images: TrainingImages, bridge: Bridge, refine_steps: int = 0) -> Extractor:
    """Return the extractor with adapters in its backbone, if it has one, for the sizes of the small images."""
    check_refinement(extractor.backbone, refine_steps)
    if extractor.backbone is None:
        return extractor
    from cmae_reid.adapters import adapt  # It imports OpenVINO.

    indices = sample_indices(len(images.gallery), ADAPTER_IMAGE_COUNT)
    sharp_images = [images.gallery.samples[index].read() for index in indices]
    small_areas = images.probe_areas / bridge.enlargement
    if not len(small_areas):
        small_areas = np.array([count_pixels(bridge.apply_random(image)) for image in sharp_images])
    areas = [*images.gallery_areas.tolist(), *small_areas.tolist()]
    required_by = format_option("refine_steps") if refine_steps else None
    backbone = adapt(
        extractor.backbone,
        sharp_images,
        areas,
        bridge.apply_for_area,
        required_by=required_by,
        cache=extractor.get_embedding_cache(),
    )
    if refine_steps and not backbone.sets:
        log.warning(
            f"{format_option('refine_steps')} has no effect: no set of adapters reduced the validation error, so none "
            "was kept."
        )
    elif refine_steps:
        from cmae_reid.refinement import refine_adapters  # It imports torch.

        sharp = images.gallery.subset(np.flatnonzero(images.gallery_areas > backbone.sets[-1].limit))
        sharp_images = [sharp.samples[index].read() for index in sample_indices(len(sharp), tuning.REFINEMENT_IMAGES)]
        backbone = refine_adapters(backbone, sharp_images, bridge.apply_for_area, refine_steps)
    return extractor.with_backbone(backbone)


def check_refinement(backbone: object, step_count: int) -> None:
    """Raise an `InputError` if `step_count` is negative, or positive and `backbone` fails `check_trainable`."""
    if step_count < 0:
        raise InputError(f"{format_option('refine_steps')} is {step_count}. Expected 0 or more.")
    if step_count:
        check_trainable(backbone, "refine_steps")


def check_trainable(backbone: object, option: str) -> None:
    """Raise an `InputError` that names `option` unless torch can run `backbone`, as `load_backbone` takes it."""
    from cmae_reid.backbones.loading import is_graph_only  # It imports OpenVINO.

    if backbone is None or is_graph_only(backbone):
        cause = f"Give {format_option('backbone')}" if backbone is None else "This one is an ONNX or OpenVINO graph"
        raise InputError(
            f"{format_option(option)} needs a backbone that torch can run: a checkpoint, a module, timm: or hf://. "
            f"{cause}."
        )


def lower_precision(extractor: Extractor, *sources: Source) -> Extractor:
    """Return the extractor with its backbone in bfloat16, if that is faster on this CPU and accurate on `sources`."""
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
