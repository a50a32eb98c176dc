"""Turning a torchreid training set into the gallery and probe samples that the stage learns from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import compute_sharp_area, find_small_images
from cmae_reid.data.degrade import Degradation, degrade_sample, draw_degradations
from cmae_reid.data.images import read_image_area
from cmae_reid.extension import InputError, Sample, Source
from cmae_reid_torchreid.custom_dataset import DISTRACTOR_PID
from cmae_reid_torchreid.datasets import find_query_cameras
from cmae_reid_torchreid.loaders import Row, create_sample, get_original_path

COPIES_SEED = 0, 1  # Differs from the seeds of the data sets' query scales.
INSPECTED_IMAGE_COUNT = 100  # Enough images to estimate whether a domain is small or blurred.


@dataclass(frozen=True)
class TrainingSamples:
    """The inputs of a fit. With no `scales` and no `bridge`, the gallery is downscaled to the probes' sizes.

    `only_queries_are_small` is true if the queries include small images and the training set does not.
    """

    gallery: Source
    probes: Source
    scales: Sequence[float] | None = None
    bridge: Source | None = None
    only_queries_are_small: bool = False


def exclude_test_identities(train: Sequence[Row], tested: Iterable[Row]) -> list[Row]:
    """Return `train` without the people in `tested`, whom `combineall` or an overlapping source may have added."""
    files = {Path(get_original_path(row[0])).resolve() for row in tested}
    people = {pid for path, pid, *_ in train if Path(get_original_path(path)).resolve() in files}
    kept = [row for row in train if row[1] not in people]
    if not kept:
        raise InputError("Every training person is also a test person, so the stage has nobody to learn from.")
    return kept


def _sample_rows(count: int, rows: Sequence[Row]) -> list[Row]:
    """Return a seeded sample of `count` rows, which is independent of file system order."""
    ordered = sorted(rows, key=lambda row: get_original_path(str(row[0])))
    return [ordered[index] for index in np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]


def _read_areas(paths: Iterable[str]) -> np.ndarray:
    return np.array([read_image_area(Path(path)) for path in paths])


def _create_samples(rows: Iterable[Row], with_cameras: bool) -> list[Sample]:
    return [
        create_sample(path, None if pid == DISTRACTOR_PID else str(pid), str(camid) if with_cameras else None)
        for path, pid, camid, _ in rows
    ]


def _select_kinship_samples(rows: Sequence[Row], far: set[Any], bridge_camera: int) -> TrainingSamples:
    old = _create_samples((row for row in rows if row[2] not in far and row[2] != bridge_camera), with_cameras=True)
    young = {sample.pid: sample for sample in _create_samples((row for row in rows if row[2] == bridge_camera), True)}
    children = _create_samples((row for row in rows if row[2] in far), with_cameras=True)
    return TrainingSamples(Source(old), Source(children), bridge=Source([young[parent.pid] for parent in old]))


def select_training_samples(
    source: Any, target: Any, scales: Sequence[float] | None, input_size: Sequence[int]
) -> TrainingSamples:
    """Return the stage's training samples, from the training rows of `source`.

    If the queries have cameras of their own, the probes are from those cameras. Otherwise they are the small images or,
    with none, downscaled copies of the gallery. No test image affects the samples or the scales.
    """
    rows = exclude_test_identities(source.train, [*target.query, *target.gallery])
    far = find_query_cameras(source)
    if getattr(source, "bridge_camera", None) is not None:
        return _select_kinship_samples(rows, far, source.bridge_camera)

    def sample_originals(chosen: Iterable[Row]) -> list[Sample]:
        sampled = _sample_rows(tuning.STAGE_IMAGES, list(chosen))
        return _create_samples(((get_original_path(path), *labels) for path, *labels in sampled), with_cameras)

    # Only cross-camera pairs count as matching. If there are none, cameras are dropped so that the labels are used.
    with_cameras = len({(pid, camid) for _, pid, camid, _ in rows}) > len({pid for _, pid, _, _ in rows})
    gallery = sample_originals(row for row in rows if row[2] not in far)
    probes = sample_originals(row for row in rows if row[2] in far) if far else gallery
    if not gallery:
        raise InputError(
            "Every training image is from the queries' cameras, so the stage has no gallery to learn from."
        )
    sharp_area = compute_sharp_area(_read_areas(sample.key for sample in gallery), input_size)
    is_small = find_small_images(_read_areas(sample.key for sample in probes), sharp_area)

    if scales is None and _has_enough_small(is_small):
        if not far:
            gallery = [sample for sample, small in zip(probes, is_small, strict=True) if not small]
            probes = [sample for sample, small in zip(probes, is_small, strict=True) if small]
        return TrainingSamples(Source(gallery), Source(probes))
    if scales is None:
        query_areas = _read_areas(row[0] for row in _sample_rows(INSPECTED_IMAGE_COUNT, target.query))
        queries_are_small = find_small_images(query_areas, sharp_area)
        return TrainingSamples(
            Source(gallery), Source(probes), (1.0,), only_queries_are_small=_has_enough_small(queries_are_small)
        )
    drawn = draw_degradations(scales, len(probes), COPIES_SEED)
    probes = [
        sample if small else degrade_sample(sample, degradation)
        for sample, small, degradation in zip(probes, is_small, drawn, strict=True)
    ]
    return TrainingSamples(Source(gallery), Source(probes), scales)


def _has_enough_small(is_small: np.ndarray) -> bool:
    return bool(is_small.sum() >= max(1, tuning.STAGE_SMALL_SHARE * len(is_small)))


def estimate_query_enlargement(queries: Sequence[Row], sharp: Sequence[Sample], scale: float) -> float:
    """Return the factor by which the queries' area was upscaled beforehand: `scale` squared, or 1.

    Large queries are either upscaled small images, which need the adapters, or high-resolution ones, which the adapters
    would degrade. The detail that they lose when downscaled by `scale` distinguishes the two.
    """
    degrade = Degradation(scale)

    def measure_detail(images: Sequence[np.ndarray]) -> float:
        return float(np.median([np.square(image - degrade(image).astype(float)).mean() for image in images]))

    tested = [create_sample(row[0]).read() for row in _sample_rows(INSPECTED_IMAGE_COUNT, queries)]
    trained = [sample.read() for sample in sharp[:: len(sharp) // INSPECTED_IMAGE_COUNT + 1]]
    heights = np.median([len(image) for image in tested]), np.median([len(image) for image in trained])
    if heights[0] * math.sqrt(scale) < heights[1]:
        return 1.0
    midway = math.sqrt(measure_detail(trained) * measure_detail([degrade(image) for image in trained]))
    return scale**2 if measure_detail(tested) < midway else 1.0
