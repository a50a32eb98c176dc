"""Matching each camera's channel means and deviations to the whole site's, at every insertion point of a backbone."""

from collections.abc import Sequence

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import compute_group_means, l2_normalise, sample_indices
from cmae_reid.backbones.backbone import Backbone
from cmae_reid.backbones.camera_adapter import CameraAdapter
from cmae_reid.backbones.insertion_points import InsertionPoint
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.samples import CameraFunction, Sample, map_images
from cmae_reid.data.tracks import Tracks
from cmae_reid.estimator.person_balance import PersonBalance
from cmae_reid.model.site.solver import compute_shrinkage
from cmae_reid.parallel import map_tasks

MAX_CONCURRENT_CAMERAS = 4  # Each holds one feature map of all its sampled images.
MEASURED_BATCH_SIZE = 4  # A batch holds every feature map of its images.

Moments = np.ndarray
"""(2, channels, 1, 1): each channel's mean and variance."""


def fit_camera_adapters(backbone: Backbone, samples: Sequence[Sample], tracks: Tracks, rows: np.ndarray) -> Backbone:
    """Return the backbone with camera adapters, fitted on these `rows` of the samples, which have no size adapters.

    There are none if the between-camera variance is low. No person dominates a camera's statistics, and
    a camera with too few people gets the identity.
    """
    points = [point for point in backbone.insertion_points if not point.has_tokens]
    cameras = tracks.sample_cameras[rows]
    if not points or len(np.unique(cameras)) < 2:
        return backbone
    plain, site_rows = backbone.plain(), _sample_rows(rows, tuning.CAMERA_BIAS_IMAGES)
    site_embeddings, image_moments = _measure_images(plain, points, [samples[row] for row in site_rows])
    if not (strength := _compute_strength(site_embeddings, tracks.sample_cameras[site_rows])):
        return backbone
    camera_rows = np.concatenate(
        [_sample_rows(rows[cameras == camera], tuning.CAMERA_STATISTICS_IMAGES) for camera in np.unique(cameras)]
    )
    camera_embeddings = map_images(
        lambda images: plain(list(map(_standardise_exposure, images))),
        [samples[row] for row in camera_rows],
        "Counting each camera's people",
    )
    balanced_rows = _select_balanced_rows(site_embeddings, site_rows, tracks, by_camera=False)
    camera_rows = _select_balanced_rows(camera_embeddings, camera_rows, tracks, by_camera=True)
    if not len(balanced_rows) or not len(camera_rows):
        return backbone

    is_balanced = np.isin(site_rows, balanced_rows)
    site_moments = [_pool_moments(moments[is_balanced]) for moments in image_moments]
    network, starts = backbone.network, [None, *points[:-1]]
    segments = list(
        map_tasks(
            lambda index: network.compile_function([points[index].name], start=starts[index]),
            range(len(points)),
            "Compiling the backbone's layers",
        )
    )

    def match_camera(camera: int) -> list[np.ndarray]:
        """Return the (2, channels, 1, 1) scales and offsets at each point. Earlier points are adapted first."""
        indices = camera_rows[tracks.sample_cameras[camera_rows] == camera]
        if not len(indices):
            return [np.stack([np.ones_like(mean), np.zeros_like(mean)]) for mean, _ in site_moments]
        trust = strength * compute_shrinkage(len(np.unique(tracks.sample_tracks[indices])))
        values, affines = map_images(network.preprocessing.resize_images, [samples[row] for row in indices]), []
        for segment, target in zip(segments, site_moments, strict=True):
            values = segment(values)[0]
            scales, offsets = _match_moments(target + trust * (_compute_moments(values) - target), target)
            values *= scales
            values += offsets
            affines.append(np.stack([scales, offsets]))
        return affines

    # The index after the last camera has no images, and so gets the identity.
    indices = range(len(tracks.camera_names) + 1)
    by_camera = map_tasks(match_camera, indices, "Matching the cameras' statistics", MAX_CONCURRENT_CAMERAS)
    by_point = (np.stack(affines, axis=1) for affines in zip(*by_camera, strict=True))
    return backbone.with_camera_adapters(
        [CameraAdapter(point, *affines) for point, affines in zip(points, by_point, strict=True)]
    )


def _measure_images(
    backbone: Backbone, points: Sequence[InsertionPoint], samples: Sequence[Sample]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the unit embeddings of `samples`, and their `_compute_raw_moments` at each of `points`, from one pass."""
    network = backbone.network
    run = network.compile_function([*(point.name for point in points), *network.outputs])

    def measure_batch(images: list[np.ndarray], _: object) -> np.ndarray:
        *maps, embeddings = run(network.preprocessing.resize_images(images))
        return np.hstack([part.reshape(len(images), -1) for part in (embeddings, *map(_compute_raw_moments, maps))])

    edges = np.cumsum([backbone.blocks[0], *(2 * point.channels for point in points[:-1])])
    rows = map_images(CameraFunction(measure_batch, MEASURED_BATCH_SIZE), samples, "Comparing the cameras")
    embeddings, *moments = np.hsplit(rows, edges)
    return l2_normalise(embeddings), [part.reshape(len(samples), 2, -1) for part in moments]


def _sample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows[sample_indices(len(rows), max_count)]


def _standardise_exposure(image: np.ndarray) -> np.ndarray:
    """Stretch `image` to the full range. Otherwise a dark camera's tracks would be detected as duplicates."""
    return np.interp(image, (image.min(), image.max()), (0, 255)).astype(np.uint8)


def _select_balanced_rows(embeddings: np.ndarray, rows: np.ndarray, tracks: Tracks, by_camera: bool) -> np.ndarray:
    """Return the `rows` that `PersonBalance.select_samples` keeps, given their `embeddings`."""
    track_indices, sample_tracks = np.unique(tracks.sample_tracks[rows], return_inverse=True)
    people = Constraints().compute_groups(tracks)[track_indices]
    balance = PersonBalance.from_samples(embeddings, sample_tracks, tracks.cameras[track_indices], people)
    return rows[balance.select_samples(by_camera)]


def _compute_strength(embeddings: np.ndarray, cameras: np.ndarray) -> float:
    """Return the adapters' strength, from 0 to 1, given the between-camera fraction of the `embeddings`' variance.

    A backbone that was trained on the site is already camera-invariant, and adapters reduce its accuracy.
    """
    embeddings = embeddings - embeddings.mean(axis=0)
    camera_names, groups = np.unique(cameras, return_inverse=True)
    share = np.square(compute_group_means(embeddings, groups)[groups]).sum() / (np.square(embeddings).sum() or 1)
    chance_share = (len(camera_names) - 1) / len(cameras)
    return float(np.interp(share - chance_share, tuning.CAMERA_BIAS_SHARES, (0, 1)))


def _compute_raw_moments(values: np.ndarray) -> np.ndarray:
    """Return (images, 2, channels): the mean and the mean square of each channel of each image."""
    flat = values.reshape(*values.shape[:2], -1)
    return np.stack([flat.mean(axis=2), np.vecdot(flat, flat) / flat.shape[2]], axis=1)


def _pool_moments(raw_moments: np.ndarray) -> Moments:
    means, mean_squares = raw_moments.mean(axis=0)
    return np.stack([means, (mean_squares - means**2).clip(0)])[..., None, None]


def _compute_moments(values: np.ndarray) -> Moments:
    return _pool_moments(_compute_raw_moments(values))


def _match_moments(actual: Moments, target: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales and offsets that turn `actual` into `target`. A variance floor bounds the scales."""
    floor = tuning.CAMERA_VARIANCE_FLOOR * target[1].mean() + np.float32(1e-12)
    scales = np.sqrt((target[1] + floor) / (actual[1] + floor))
    return scales, target[0] - scales * actual[0]
