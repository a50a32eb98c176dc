"""Fitting a stack of adapters for each group of image sizes, and keeping those that reduce the held-out error."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import compute_sharp_area, count_pixels, find_small_images, iterate_chunks, l2_normalise
from cmae_reid.backbones.adapter import Adapter, AdapterSet
from cmae_reid.backbones.adapter_regression import fit_adapter, gather_positions
from cmae_reid.backbones.backbone import Backbone
from cmae_reid.backbones.insertion_points import InsertionPoint
from cmae_reid.backbones.network import BatchFunction, Network
from cmae_reid.errors import InputError
from cmae_reid.parallel import GPU_BATCH_SIZE, map_tasks


@dataclass(frozen=True)
class SizeGroup:
    areas: np.ndarray
    """The pixel counts of the group's training images."""
    limit: float
    """The maximum pixel count for which the group's adapters are selected."""


def group_by_size(areas: Sequence[float], sharp_area: float) -> list[SizeGroup]:
    """Group the areas that are well below `sharp_area`, in ascending order. Groups under MIN_SIZE_SHARE are dropped."""
    small = np.sort(np.asarray(areas)[find_small_images(areas, sharp_area)]).astype(float)
    if not len(small):
        return []
    floor = np.quantile(small, tuning.MIN_SIZE_SHARE)
    spread = max(tuning.SIZE_SPREAD, (small[-1] / floor) ** (1 / tuning.MAX_ADAPTER_SETS) * 1.001)
    groups = []
    while len(small):
        count = np.searchsorted(small, max(small[0], floor) * spread, side="right")
        groups.append(small[:count])
        small = small[count:]
    is_sufficient = tuning.MIN_SIZE_SHARE * sum(map(len, groups))
    groups = [group for group in groups if len(group) >= is_sufficient]
    above = [group[0] for group in groups[1:]] + [sharp_area]
    return [
        SizeGroup(group, float(min(group[-1] * tuning.SIZE_MARGIN, np.sqrt(group[-1] * next_size))))
        for group, next_size in zip(groups, above, strict=True)
    ]


log = logging.getLogger(__name__)
ShrinkFunction = Callable[[np.ndarray, float], np.ndarray]

BATCH_SIZE = 4
MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class TeacherActivations:
    """The unadapted network's activations for the sharp images at one insertion point."""

    point: InsertionPoint
    positions: np.ndarray
    """(images, samples)"""
    values: np.ndarray
    """(images, samples, channels)"""


def select_insertion_points(points: Sequence[InsertionPoint]) -> list[InsertionPoint]:
    """Keep only the first point on each fine grid. The others cost the most to adapt, and gain little."""
    kept: list[InsertionPoint] = []
    for point in points:
        if point.positions <= tuning.ADAPTER_FINE_GRID or not kept or kept[-1].positions != point.positions:
            kept.append(point)
    return kept


def _run_in_parallel(job: Callable[[slice], None], count: int, network: Network) -> None:
    batch_size = BATCH_SIZE if network.device == "cpu" else GPU_BATCH_SIZE
    for _ in map_tasks(job, list(iterate_chunks(count, 1, batch_size)), "Fitting adapters"):
        pass


def _forward_layers(network: Network, layers: BatchFunction, values: np.ndarray, point: InsertionPoint) -> np.ndarray:
    """Run the layers between two insertion points, and return the activations at the second."""
    result = np.empty((len(values), *point.shape), np.float32)
    _run_in_parallel(lambda part: np.copyto(result[part], layers(values[part])[0]), len(values), network)
    return result


def record_teacher_activations(
    network: Network, points: Sequence[InsertionPoint], images: Sequence[np.ndarray], rng: np.random.Generator
) -> list[TeacherActivations]:
    """Run the sharp images once, and keep a sample of positions at every insertion point."""
    teacher_activations = []
    for point in points:
        positions = np.array([rng.permutation(point.positions)[: tuning.ADAPTER_POSITIONS] for _ in images])
        teacher_activations.append(
            TeacherActivations(point, positions, np.empty((*positions.shape, point.channels), np.float32))
        )
    run = network.compile_function([point.name for point in points])

    def sample_activations(part: slice) -> None:
        for activations, values in zip(
            teacher_activations, run(network.preprocessing.resize_images(images[part])), strict=True
        ):
            activations.values[part] = gather_positions(activations.point, values, activations.positions[part])

    _run_in_parallel(sample_activations, len(images), network)
    return teacher_activations


def fit_adapter_stack(
    network: Network, teacher_activations: Sequence[TeacherActivations], bridge: Sequence[np.ndarray]
) -> list[Adapter]:
    """Fit the adapters in layer order, each on the bridge activations after the preceding adapters."""
    adapters: list[Adapter] = []
    values, start = network.preprocessing.resize_images(bridge), None
    for activations in teacher_activations:
        values = _forward_layers(
            network, network.compile_function([activations.point.name], adapters[-1:], start), values, activations.point
        )
        adapters.append(fit_adapter(activations.point, values, activations.values, activations.positions))
        start = activations.point
    return adapters


def compute_max_image_count(points: Sequence[InsertionPoint]) -> int:
    """Return how many images fit in MAX_BYTES, with all teacher samples and two full feature maps in memory."""
    sampled = sum(min(point.positions, tuning.ADAPTER_POSITIONS) * point.channels for point in points)
    return max(
        tuning.MIN_ADAPTER_IMAGES, MAX_BYTES // (4 * (sampled + 2 * max(math.prod(point.shape) for point in points)))
    )


def compute_embedding_error(embeddings: np.ndarray, sharp: np.ndarray) -> float:
    """Return the mean squared distance, at unit length, from each embedding to that of its sharp image."""
    return float(np.square(l2_normalise(embeddings) - l2_normalise(sharp)).sum(axis=1).mean())


def adapt(
    backbone: Backbone,
    sharp: Sequence[np.ndarray],
    areas: Sequence[float],
    shrink: ShrinkFunction,
    seed: int = 0,
    required_by: str | None = None,
) -> Backbone:
    """Return a copy of `backbone` with adapters for the sizes of the small `areas`. It needs no labels.

    Args:
        sharp: A few hundred training gallery images, as RGB bytes. Any that are small themselves are excluded.
        areas: The number of pixels in each of the user's training images, in both domains.
        shrink: Creates the bridge: degrades an image as the probes' camera would, to about a given pixel count.
        required_by: An option that needs adapters. If the input allows none, an `InputError` names it and the cause.
    """
    network, plain, rng = backbone.network, backbone.plain(), np.random.default_rng(seed)
    own_areas = np.array([count_pixels(image) for image in sharp])
    sharp_area = compute_sharp_area(own_areas, backbone.size)
    images = [sharp[index] for index in rng.permutation(np.flatnonzero(~find_small_images(own_areas, sharp_area)))]
    size_groups = group_by_size(areas, sharp_area)
    points, cause = select_insertion_points(backbone.insertion_points), None
    if not points:
        cause = "the backbone has no feature map that every path passes through"
    elif len(images) < tuning.MIN_ADAPTER_IMAGES:
        cause = f"they need {tuning.MIN_ADAPTER_IMAGES} sharp gallery images, and there are {len(images)}"
    elif not size_groups:
        cause = "no image is much smaller than the gallery's"
    if cause and required_by:
        raise InputError(f"{required_by} needs adapters, and none can be fitted: {cause}. Omit it.")
    if cause:
        log.log(logging.INFO if points else logging.WARNING, f"The model gets no adapters: {cause}.")
        return backbone.with_adapters([])

    count = max(tuning.MIN_ADAPTER_IMAGES // 4, round(tuning.ADAPTER_HELD_OUT * len(images)))
    held_out, training = images[:count], images[count:][: compute_max_image_count(points)]
    teacher_activations, target = record_teacher_activations(network, points, training, rng), plain(held_out)
    sets, outcomes = [], []
    for size_group in size_groups:
        bridge = [shrink(image, rng.choice(size_group.areas)) for image in (*held_out, *training)]
        candidate = AdapterSet(
            float(np.median(size_group.areas)),
            size_group.limit,
            fit_adapter_stack(network, teacher_activations, bridge[count:]),
        )
        before = compute_embedding_error(plain(bridge[:count]), target)
        after = compute_embedding_error(plain.with_adapters([candidate])(bridge[:count], areas=[0] * count), target)
        if after < (1 - tuning.MIN_ADAPTER_GAIN) * before:
            sets.append(candidate)
            outcomes.append(f"{1 - after / before:.0%} for {candidate.area:.0f}-pixel crops")
        else:
            outcomes.append(f"at most {tuning.MIN_ADAPTER_GAIN:.0%} for {candidate.area:.0f}-pixel crops (dropped)")
    log.info(
        f"Adapters, fitted on {len(training):,} images: validation feature error reduced by {'; '.join(outcomes)}."
    )
    return backbone.with_adapters(sets)
