"""Dense colour SIFT (Zhao, Ouyang and Wang, CVPR 2013), the paper's patch descriptor."""

from collections.abc import Sequence

import cv2
import numpy as np

from cmae_reid.arrays import l2_normalise
from cmae_reid.features.base import HEIGHT, WIDTH, resize_image

PATCH, STEP, CELLS, DIRECTIONS, BINS = 10, 4, 4, 8, 32
SCALES = (0.5, 0.75, 1)
_TOPS, _LEFTS = (np.arange(0, length - PATCH + 1, STEP) for length in (HEIGHT, WIDTH))
SHAPE = len(_TOPS), len(_LEFTS), 3 * len(SCALES) * BINS + 3 * CELLS**2 * DIRECTIONS
_OPPONENT = np.array([[1, -1, 0, 127.5], [0.5, 0.5, -1, 127.5], [1 / 3, 1 / 3, 1 / 3, 0]])


def _compute_cell_weights(starts: np.ndarray, length: int) -> np.ndarray:
    """Return (patches × cells, pixels) weights that interpolate each pixel between cells along one axis."""
    centres = (starts[:, None] + (np.arange(CELLS) + 0.5) * PATCH / CELLS).reshape(-1, 1)
    return (1 - abs(np.arange(length) + 0.5 - centres) * CELLS / PATCH).clip(0).astype(np.float32)


def _list_patch_pixels(starts: np.ndarray, scale: float) -> np.ndarray:
    return (starts[:, None] * scale).astype(int) + np.arange(int(PATCH * scale))


_DOWN, _ACROSS = _compute_cell_weights(_TOPS, HEIGHT), _compute_cell_weights(_LEFTS, WIDTH)


def _normalise_histograms(histograms: np.ndarray) -> np.ndarray:
    """Apply SIFT's normalisation, which keeps one large bin from dominating the distance."""
    return l2_normalise(l2_normalise(histograms).clip(max=0.2))


def _compute_colour_histograms(image: np.ndarray, scale: float) -> np.ndarray:
    small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    levels = cv2.transform(small, _OPPONENT) // (256 // BINS) + np.arange(3) * BINS
    patches = levels[_list_patch_pixels(_TOPS, scale)[:, None, :, None], _list_patch_pixels(_LEFTS, scale)[:, None]]
    count = SHAPE[0] * SHAPE[1]
    cells = patches.reshape(count, -1) + np.arange(count)[:, None] * 3 * BINS
    counts = np.bincount(cells.ravel(), minlength=count * 3 * BINS).astype(np.float32)
    return _normalise_histograms(counts.reshape(-1, BINS)).reshape(*SHAPE[:2], -1)


def _compute_sift(channel: np.ndarray) -> np.ndarray:
    dy, dx = np.gradient(channel)
    turn = np.arctan2(dy, dx) * np.float32(DIRECTIONS / (2 * np.pi))
    separation = abs(turn - np.arange(-DIRECTIONS // 2, DIRECTIONS // 2, dtype=np.float32)[:, None, None])
    maps = (1 - np.minimum(separation, DIRECTIONS - separation)).clip(0) * np.sqrt(dx * dx + dy * dy)
    cells = (_DOWN @ maps @ _ACROSS.T).reshape(DIRECTIONS, SHAPE[0], CELLS, SHAPE[1], CELLS)
    return _normalise_histograms(cells.transpose(1, 3, 2, 4, 0).reshape(*SHAPE[:2], -1))


def extract_colour_sift(images: Sequence[np.ndarray]) -> np.ndarray:
    """Return (images, 30 rows, 10 columns, 672 values) descriptors, in float16 to save memory."""
    patches = np.empty((len(images), *SHAPE), np.float16)
    for image, out in zip(images, patches, strict=True):
        hue, saturation, value = cv2.split(cv2.cvtColor(resize_image(image, (HEIGHT, WIDTH)), cv2.COLOR_RGB2HSV_FULL))
        even = cv2.cvtColor(cv2.merge([hue, saturation, cv2.equalizeHist(value)]), cv2.COLOR_HSV2RGB_FULL)
        lab = cv2.split(cv2.cvtColor(even, cv2.COLOR_RGB2Lab).astype(np.float32))
        np.concatenate(
            [*(_compute_colour_histograms(even, scale) for scale in SCALES), *map(_compute_sift, lab)], axis=-1, out=out
        )
    return patches
