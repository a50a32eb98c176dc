"""Gaussian of Gaussians (Matsukawa, Okabe, Suzuki and Sato, CVPR 2016)."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import cv2
import numpy as np

from cmae_reid.arrays import compute_bin_centres, compute_centre_weights
from cmae_reid.features.base import HEIGHT, WIDTH, Descriptor, apply_retinex, resize_image
from cmae_reid.features.logm import compute_log_vectors
from cmae_reid.jit import compile_function

PATCH, STEP, STRIPES = 5, 3, 7
SHARED = 5  # Row position and four gradient directions, the same in every colour space.
COLOURS = (3, 3, 3, 2)  # RGB, Lab, HSV and normalised red-green.
_CENTRES = np.array([0.5, 0, 0, 0, 0, 128, 128, 128, 102, 128, 128, 102, 51, 102, 0.33, 0.33], np.float32)
_GAINS = np.array([1, 1, 1, 1, 1, *np.array([1, 1, 1, 1, 5, 5, 1, 1, 1]) / 255, 4, 4], np.float32)

_TOPS = np.arange(0, HEIGHT - PATCH + 1, STEP)
_HALF = np.arange(1, (WIDTH - PATCH) // 2, STEP)
_LEFTS = np.concatenate([_HALF, WIDTH - PATCH - _HALF[::-1]])  # Symmetric, so that mirroring is a permutation.


def _count_triangle_entries(n: int) -> int:
    return n * (n + 1) // 2


def compute_pixel_features(image: np.ndarray) -> np.ndarray:
    """Return feature planes: row position, gradients towards right, down, left and up, then the colour spaces.

    Unlike the authors, we centre each plane, stretch the chroma, weaken the gradients, which blur destroys, and take
    RGB after Retinex.
    """
    rgb = image.astype(np.float32) / 255
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    dx, dy = (cv2.Sobel(grey, -1, *order, ksize=1, scale=0.4) for order in ((1, 0), (0, 1)))
    spaces = (
        apply_retinex(image, keep_colour=True),
        cv2.cvtColor(image, cv2.COLOR_RGB2Lab),
        cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL),
    )
    return _stack_planes(dx, dy, np.arctan2(abs(dy), abs(dx)), spaces, rgb)


@compile_function(error_model="numpy")
def _stack_planes(
    dx: np.ndarray, dy: np.ndarray, angle: np.ndarray, spaces: tuple[np.ndarray, ...], rgb: np.ndarray
) -> np.ndarray:
    planes = np.empty((len(_CENTRES), HEIGHT, WIDTH), np.float32)
    for y in range(HEIGHT):
        planes[0, y] = y / (HEIGHT - 1)
        for x in range(WIDTH):
            magnitude = np.sqrt(dx[y, x] * dx[y, x] + dy[y, x] * dy[y, x])
            vertical = magnitude * angle[y, x] * np.float32(2 / np.pi)
            planes[1, y, x] = (magnitude - vertical) * (dx[y, x] > 0)
            planes[2, y, x] = vertical * (dy[y, x] > 0)
            planes[3, y, x] = (magnitude - vertical) * (dx[y, x] < 0)
            planes[4, y, x] = vertical * (dy[y, x] < 0)
        for space, colours in enumerate(spaces):
            for channel in range(3):
                for x in range(WIDTH):
                    planes[SHARED + 3 * space + channel, y, x] = colours[y, x, channel]
        for x in range(WIDTH):
            total = rgb[y, x, 0] + rgb[y, x, 1] + rgb[y, x, 2] + np.float32(1e-3)
            planes[-2, y, x], planes[-1, y, x] = rgb[y, x, 0] / total, rgb[y, x, 1] / total
    for plane, values in enumerate(planes.reshape(len(planes), -1)):
        for pixel in range(len(values)):
            values[pixel] = (values[pixel] - _CENTRES[plane]) * _GAINS[plane]
    return planes


@compile_function()
def _cut_patches(planes: np.ndarray) -> np.ndarray:
    """Return the patches of `planes` as (planes, pixels of a patch, patches)."""
    patches = np.empty((len(planes), PATCH * PATCH, len(_TOPS) * len(_LEFTS)), np.float32)
    for plane in range(len(planes)):
        for pixel in range(PATCH * PATCH):
            for row in range(len(_TOPS)):
                line = planes[plane, _TOPS[row] + pixel // PATCH, pixel % PATCH :]
                for column in range(len(_LEFTS)):
                    patches[plane, pixel, row * len(_LEFTS) + column] = line[_LEFTS[column]]
    return patches


@compile_function(fastmath=True)
def _compute_patch_moments(patches: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Return the mean of [x; 1][x; 1]' over each patch, as packed lower triangles."""
    n, (_, pixels, count) = len(planes), patches.shape
    moments = np.zeros(((n + 1) * (n + 2) // 2, count), np.float32)
    ones = np.ones((pixels, count), np.float32)
    position = 0
    for i in range(n + 1):
        for j in range(i + 1):
            first, second = patches[planes[i]] if i < n else ones, patches[planes[j]] if j < n else ones
            for pixel in range(pixels):
                for patch in range(count):
                    moments[position, patch] += first[pixel, patch] * second[pixel, patch]
            position += 1
    return moments / np.float32(pixels)


@compile_function()
def _regularise_moments(moments: np.ndarray, n: int) -> None:
    """Add a thousandth of each covariance's trace to its diagonal."""
    entries, count = moments.shape
    squares, means = np.zeros(count, np.float32), np.zeros(count, np.float32)
    for i in range(n):
        for lane in range(count):
            squares[lane] += moments[i * (i + 3) // 2, lane]
            means[lane] += moments[entries - n - 1 + i, lane] ** 2
    ridge = np.float32(0.001) * np.maximum(squares - means, np.float32(0.01))
    for i in range(n):
        for lane in range(count):
            moments[i * (i + 3) // 2, lane] += ridge[lane]


def _embed_gaussians(moments: np.ndarray, n: int) -> np.ndarray:
    """Return n-dimensional Gaussians as log-Euclidean vectors. `moments` have the form [C + m m', m; m', 1]."""
    _regularise_moments(moments, n)
    return compute_log_vectors(moments, n + 1)


# Each stripe is two eighths of the image, and holds the patches that are centred in them.
_EIGHTHS = np.searchsorted(_TOPS + PATCH // 2, np.arange(STRIPES + 2) * HEIGHT / 8) * len(_LEFTS)
_PATCH_WEIGHTS = np.tile(compute_centre_weights((_LEFTS + PATCH / 2) / WIDTH, 0.25), len(_TOPS)).astype(np.float32)
_PLANES = [np.r_[:SHARED, start:end] for start, end in pairwise(SHARED + np.cumsum([0, *COLOURS]))]
_lower = cache(np.tril_indices)


@compile_function(fastmath=True)
def _compute_stripe_moments(vectors: np.ndarray) -> np.ndarray:
    """Return (stripes, entries): the packed, weighted mean of [v; 1][v; 1]' over (values, patches) `vectors`."""
    n = len(vectors) + 1
    sums = np.empty((STRIPES + 1, n, n), np.float32)
    for eighth in range(STRIPES + 1):
        first, end = _EIGHTHS[eighth], _EIGHTHS[eighth + 1]
        plain, weighted = np.ones((n, end - first), np.float32), np.empty((n, end - first), np.float32)
        weights = _PATCH_WEIGHTS[first:end]
        weighted[-1] = weights
        for value in range(n - 1):
            row = vectors[value, first:end]
            for patch in range(end - first):
                plain[value, patch], weighted[value, patch] = row[patch], row[patch] * weights[patch]
        np.dot(weighted, plain.T, sums[eighth])
    moments = np.empty((STRIPES, n * (n + 1) // 2), np.float32)
    for stripe in range(STRIPES):
        upper, lower = sums[stripe], sums[stripe + 1]
        total = upper[-1, -1] + lower[-1, -1]
        for i in range(n):
            row = moments[stripe, i * (i + 1) // 2 :]
            for j in range(i + 1):
                row[j] = (upper[i, j] + lower[i, j]) / total
    return moments


def _compute_colour_space_moments(image: np.ndarray) -> list[np.ndarray]:
    """Return the stripes' moments in each colour space."""
    patches = _cut_patches(compute_pixel_features(image))
    return [
        _compute_stripe_moments(_embed_gaussians(_compute_patch_moments(patches, planes), len(planes)))
        for planes in _PLANES
    ]


@cache
def _find_mirror_pairs(colours: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index pairs in a stripe that swap under mirroring, each pair once, and the weight of their sum."""
    swap = np.array([0, 3, 2, 1, 4, *range(SHARED, SHARED + colours)])
    for _ in ("patch", "stripe"):
        swap = np.append(swap, len(swap))
        first, second = (swap[index] for index in _lower(len(swap)))
        high = np.maximum(first, second)
        swap = high * (high + 1) // 2 + np.minimum(first, second)
    kept = np.flatnonzero(swap >= np.arange(len(swap)))
    return kept, swap[kept], np.where(swap[kept] == kept, 0.5, np.sqrt(0.5))


class GOG(Descriptor):
    """One block per colour space, averaged with the mirror image's. Values that this makes equal are kept once."""

    blocks = tuple(STRIPES * len(_find_mirror_pairs(colours)[0]) for colours in COLOURS)
    heights = np.concatenate([compute_bin_centres(STRIPES).repeat(width // STRIPES) for width in blocks])

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        moments = [_compute_colour_space_moments(resize_image(image, self.size)) for image in images]
        blocks = []
        for colours, space in zip(COLOURS, zip(*moments, strict=True), strict=True):
            # The stripes of all the images share a pass, to fill its SIMD lanes.
            stripes = _embed_gaussians(
                np.ascontiguousarray(np.vstack(space).T), _count_triangle_entries(SHARED + colours + 1)
            )
            value, mirrored, weight = _find_mirror_pairs(colours)
            blocks.append(((stripes[value] + stripes[mirrored]).T * weight).reshape(len(images), -1))
        return np.hstack(blocks, dtype=np.float32)
