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
from cmae_reid.backbones.openvino_backend import compile_adapter
from cmae_reid.errors import InputError
from cmae_reid.features.cache import FeatureCache
from cmae_reid.parallel import GPU_BATCH_SIZE, map_tasks

log = logging.getLogger(__name__)
ShrinkFunction = Callable[[np.ndarray, float], np.ndarray]

BATCH_SIZE = 4
MAX_BYTES = 1 << 30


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
    groups = _merge_contiguous_groups([group for group in groups if len(group) >= is_sufficient], floor)
    above = [group[0] for group in groups[1:]] + [sharp_area]
    return [
        SizeGroup(group, float(min(group[-1] * tuning.SIZE_MARGIN, np.sqrt(group[-1] * next_size))))
        for group, next_size in zip(groups, above, strict=True)
    ]


def _merge_contiguous_groups(groups: Sequence[np.ndarray], floor: float) -> list[np.ndarray]:
    """Merge adjacent groups with no gap between them, up to MERGED_SIZE_SPREAD. Areas under `floor` are outliers."""
    merged: list[np.ndarray] = []
    for group in groups:
        is_contiguous = bool(merged) and group[0] <= tuning.MAX_SIZE_GAP * merged[-1][-1]
        if is_contiguous and group[-1] <= tuning.MERGED_SIZE_SPREAD * max(merged[-1][0], floor):
            merged[-1] = np.concatenate([merged[-1], group])
        else:
            merged.append(group)
    return merged


def compute_training_count(size_group: SizeGroup, sharp_area: float) -> int:
    """Return the number of images to fit a group's adapters on. A stronger downscaling needs more."""
    area_ratio = sharp_area / float(np.median(size_group.areas))
    return max(tuning.MIN_SET_IMAGES, round(tuning.SET_IMAGES_PER_AREA_RATIO * area_ratio))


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


def _forward_layers(
    network: Network, layers: Sequence[BatchFunction], values: np.ndarray, shape: Sequence[int]
) -> np.ndarray:
    """Return the (images, *shape) result of applying each of `layers` in turn to `values`."""
    result = np.empty((len(values), *shape), np.float32)

    def forward_batch(part: slice) -> None:
        batch = values[part]
        for function in layers:
            (batch,) = function(batch)
        result[part] = batch.reshape(-1, *shape)

    _run_in_parallel(forward_batch, len(values), network)
    return result


def run_teacher(
    backbone: Backbone, points: Sequence[InsertionPoint], images: Sequence[np.ndarray], rng: np.random.Generator
) -> tuple[list[TeacherActivations], np.ndarray]:
    """Run the sharp images once. Return a sample of positions at every insertion point, and the embeddings."""
    teacher_activations = []
    for point in points:
        positions = np.array([rng.permutation(point.positions)[: tuning.ADAPTER_POSITIONS] for _ in images])
        teacher_activations.append(
            TeacherActivations(point, positions, np.empty((*positions.shape, point.channels), np.float32))
        )
    embeddings = np.empty((len(images), backbone.blocks[0]), np.float32)
    network = backbone.network
    run = network.compile_function([*(point.name for point in points), *network.outputs])

    def sample_activations(part: slice) -> None:
        *maps, outputs = run(network.preprocessing.resize_images(images[part]))
        embeddings[part] = outputs.reshape(len(outputs), -1)
        for activations, values in zip(teacher_activations, maps, strict=True):
            activations.values[part] = gather_positions(activations.point, values, activations.positions[part])

    _run_in_parallel(sample_activations, len(images), network)
    return teacher_activations, embeddings


def fit_adapter_stack(
    backbone: Backbone,
    teacher_activations: Sequence[TeacherActivations],
    bridge: Sequence[np.ndarray],
    held_out_count: int,
) -> tuple[list[Adapter], np.ndarray]:
    """Fit the adapters in layer order, each on the bridge activations after the preceding adapters.

    Args:
        bridge: A small copy of each of the teacher's first images. The first `held_out_count` are not fitted on.

    Returns:
        The adapters, and the (images, width) embeddings of `bridge` with them.
    """
    adapters: list[Adapter] = []
    network = backbone.network
    values, start = network.preprocessing.resize_images(bridge), None
    last_adapter: list[BatchFunction] = []
    training = slice(held_out_count, len(bridge))
    for teacher in teacher_activations:
        layers = [*last_adapter, network.compile_function([teacher.point.name], start)]
        values = _forward_layers(network, layers, values, teacher.point.shape)
        adapters.append(
            fit_adapter(teacher.point, values[training], teacher.values[training], teacher.positions[training])
        )
        start, last_adapter = teacher.point, [compile_adapter(adapters[-1])]
    layers = [*last_adapter, network.compile_function(list(network.outputs), start)]
    return adapters, _forward_layers(network, layers, values, backbone.blocks[:1])


def compute_max_image_count(points: Sequence[InsertionPoint]) -> int:
    """Return how many images fit in MAX_BYTES, with all teacher samples and two full feature maps in memory."""
    sampled = sum(min(point.positions, tuning.ADAPTER_POSITIONS) * point.channels for point in points)
    return max(
        tuning.MIN_ADAPTER_IMAGES, MAX_BYTES // (4 * (sampled + 2 * max(math.prod(point.shape) for point in points)))
    )


def compute_embedding_error(embeddings: np.ndarray, sharp: np.ndarray) -> float:
    """Return the mean squared distance, at unit length, from each embedding to that of its sharp image."""
    return float(np.square(l2_normalise(embeddings) - l2_normalise(sharp)).sum(axis=1).mean())


def _cache_embeddings(
    cache: FeatureCache | None, backbone: Backbone, images: Sequence[np.ndarray], embeddings: np.ndarray
) -> None:
    """Store `embeddings` as those that `backbone` gives with its one adapter set, or with none."""
    if cache is not None:
        cache.store_features(images, backbone.get_cache_key(area=0), embeddings)


def adapt(
    backbone: Backbone,
    sharp: Sequence[np.ndarray],
    areas: Sequence[float],
    shrink: ShrinkFunction,
    seed: int = 0,
    required_by: str | None = None,
    cache: FeatureCache | None = None,
) -> Backbone:
    """Return a copy of `backbone` with adapters for the sizes of the small `areas`. It needs no labels.

    Args:
        sharp: A few hundred training gallery images, as RGB bytes. Any that are small themselves are excluded.
        areas: The number of pixels in each of the user's training images, in both domains.
        shrink: Creates the bridge: degrades an image as the probes' camera would, to about a given pixel count.
        required_by: An option that needs adapters. If the input allows none, an `InputError` names it and the cause.
        cache: Receives the embeddings that the fit computes anyway, of the sharp images and of their bridge.
    """
    plain, rng = backbone.plain(), np.random.default_rng(seed)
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

    max_count = compute_max_image_count(points)
    training_counts = [min(compute_training_count(group, sharp_area), max_count) for group in size_groups]
    held_out_count = max(tuning.MIN_ADAPTER_IMAGES // 4, round(tuning.ADAPTER_HELD_OUT * len(images)))
    held_out_count = min(held_out_count, tuning.MAX_ADAPTER_HELD_OUT)
    held_out = slice(held_out_count)
    images = images[: held_out_count + max(training_counts)]
    teacher_activations, sharp_embeddings = run_teacher(plain, points, images, rng)
    _cache_embeddings(cache, plain, images, sharp_embeddings)
    sets, outcomes = [], []
    for size_group, training_count in zip(size_groups, training_counts, strict=True):
        bridge = [shrink(image, rng.choice(size_group.areas)) for image in images[: held_out_count + training_count]]
        adapters, embeddings = fit_adapter_stack(plain, teacher_activations, bridge, held_out_count)
        candidate = AdapterSet(float(np.median(size_group.areas)), size_group.limit, adapters)
        _cache_embeddings(cache, plain.with_adapters([candidate]), bridge, embeddings)
        before = compute_embedding_error(plain(bridge[held_out]), sharp_embeddings[held_out])
        after = compute_embedding_error(embeddings[held_out], sharp_embeddings[held_out])
        if after < (1 - tuning.MIN_ADAPTER_GAIN) * before:
            sets.append(candidate)
            outcomes.append(f"{1 - after / before:.0%} for {candidate.area:.0f}-pixel crops")
        else:
            outcomes.append(f"at most {tuning.MIN_ADAPTER_GAIN:.0%} for {candidate.area:.0f}-pixel crops (dropped)")
    log.info(
        f"Adapters, fitted on {len(images) - held_out_count:,} images: validation feature error reduced by "
        f"{'; '.join(outcomes)}."
    )
    return backbone.with_adapters(sets)
