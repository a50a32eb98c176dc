"""The closed-form steps of a site's encoders: camera means, a basis, whitening by groups, and a map for each camera."""

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import compute_group_means, compute_group_sums
from cmae_reid.estimator.linalg import compute_second_moment, compute_top_eigenpairs, solve_generalised_eigenproblem
from cmae_reid.estimator.person_balance import PersonBalance
from cmae_reid.estimator.spectral_solver import select_whitened_directions


def compute_shrinkage(track_counts: np.ndarray | float) -> np.ndarray:
    """Return the weight, from 0 to 1, of a mean over `track_counts` tracks. A mean of few encodes identity."""
    squares = np.square(track_counts, dtype=np.float32)
    return squares / (squares + tuning.HALF_TRUST_TRACKS**2)


def compute_camera_means(track_features: np.ndarray, balance: PersonBalance) -> np.ndarray:
    """Return (cameras + 1, width): each camera's mean track, shrunk towards the site's, which is the last row.

    No person dominates a mean. A camera with too few people gets the site's, and such a site gets zeros.
    """
    weights = balance.compute_track_weights(by_camera=False)
    site_mean = compute_shrinkage(weights.sum()) * (weights @ track_features) / (weights.sum() or 1)

    weights = balance.compute_track_weights(by_camera=True)[:, None]
    totals = compute_group_sums(weights, balance.cameras)
    offsets = compute_group_sums(weights * (track_features - site_mean), balance.cameras) / totals.clip(1e-6)
    return np.vstack([site_mean + compute_shrinkage(totals) * offsets, site_mean])


def create_random_projection(width: int, max_dim: int) -> np.ndarray:
    """Return (width, dim) orthonormal columns that depend on no data, and approximately preserve cosines."""
    return np.linalg.qr(np.random.default_rng(0).standard_normal((width, min(width, max_dim)), np.float32))[0]


def compute_basis(rows: np.ndarray, max_directions: int) -> np.ndarray:
    """Return (width, directions) orthonormal columns that nearly span the top principal directions of `rows`."""
    count, width = rows.shape
    if width <= max_directions:
        return np.eye(width, dtype=np.float32)
    sketch = rows.T
    if count > max_directions:
        sketch = rows.T @ (rows @ np.random.default_rng(0).standard_normal((width, max_directions), np.float32))
        return np.linalg.qr(sketch)[0]
    squared_lengths, vectors = compute_top_eigenpairs(compute_second_moment(sketch))
    return sketch @ (vectors / np.sqrt(squared_lengths)).astype(np.float32)


def fit_whitening(
    rows: np.ndarray,
    total_scatter: np.ndarray,
    groups: np.ndarray,
    max_dim: int,
    flattening: float = tuning.SITE_FLATTENING,
) -> np.ndarray:
    """Return the (width, dim) solutions of (St + λI) w = μ (Sw + λI) w, each scaled by √(1 − 1/μ).

    St is `total_scatter`, the mean of x'x, and Sw the scatter within the (n,) `groups`.
    λ falls as `repeat_count` grows. The exponent `flattening` then damps the directions with the largest ratios.
    """
    repeat_count = len(rows) - len(np.unique(groups))
    within_scatter = compute_second_moment(rows - compute_group_means(rows, groups)[groups]) / max(repeat_count, 1)
    mean_variance = within_scatter.diagonal().mean() or total_scatter.diagonal().mean() or 1
    noise = (tuning.SITE_NOISE + tuning.SITE_NOISE_ROWS / max(repeat_count, 1)) * mean_variance * np.eye(rows.shape[1])
    ratios, columns = select_whitened_directions(
        *solve_generalised_eigenproblem(total_scatter + noise, within_scatter + noise)
    )
    ratios, columns = ratios[:max_dim], columns[:, :max_dim]
    return (columns * (ratios + ratios.mean()) ** -flattening).astype(np.float32)


def fit_camera_maps(codes: np.ndarray, people: np.ndarray, cameras: np.ndarray, camera_count: int) -> np.ndarray:
    """Return (cameras + 1, dim, dim) ridge regressions from a code to its person's mean code on the other cameras.

    The ridge pulls each map towards the identity, which is also the last map, and that of a camera with fewer
    than MIN_AVERAGED_PEOPLE linked people.
    """
    dim = codes.shape[1]
    maps = np.tile(np.eye(dim, dtype=np.float32), (camera_count + 1, 1, 1))
    if not len(codes):
        return maps
    views = np.unique(people * camera_count + cameras, return_inverse=True)[1]
    other_counts = np.bincount(people)[people] - np.bincount(views)[views]
    other_sums = compute_group_sums(codes, people)[people] - compute_group_sums(codes, views)[views]
    for camera in range(camera_count):
        rows = np.flatnonzero((cameras == camera) & (other_counts > 0))
        if (person_count := len(np.unique(people[rows]))) < tuning.MIN_AVERAGED_PEOPLE:
            continue
        inputs, targets = codes[rows], other_sums[rows] / other_counts[rows, None]
        scatter = compute_second_moment(inputs)
        share = tuning.CAMERA_MAP_RIDGE + tuning.CAMERA_MAP_RIDGE_PEOPLE / person_count
        ridge = share * (scatter.diagonal().mean() or 1) * np.eye(dim)
        maps[camera] += np.linalg.solve(scatter + ridge, inputs.T @ (targets - inputs))
    return maps
