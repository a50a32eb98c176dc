"""Local maximal occurrence (Liao, Hu, Zhu and Li, CVPR 2015)."""

import cv2
import numpy as np

from cmae_reid.arrays import compute_bin_centres, l2_normalise
from cmae_reid.features.base import Descriptor, apply_retinex
from cmae_reid.jit import compile_function

WINDOW, STEP, SCALES, TOLERANCE = 10, 5, 3, 0.3


def assign_colour_bins(image: np.ndarray) -> np.ndarray:
    """Return each pixel's cell in an 8 × 8 × 8 grid."""
    level = (image >> 5).astype(np.intp)
    return level[..., 0] * 64 + level[..., 1] * 8 + level[..., 2]


@compile_function()
def _compute_row_maxima(codes: np.ndarray, bins: int) -> np.ndarray:
    """Return, for each row of windows, each code's maximum count over those windows."""
    rows = (len(codes) - WINDOW) // STEP + 1
    maxima, counts = np.zeros((rows, bins), np.float32), np.zeros(bins, np.float32)
    for row in range(rows):
        for left in range(0, codes.shape[1] - WINDOW + 1, STEP):
            counts[:] = 0
            for code in codes[row * STEP : row * STEP + WINDOW, left : left + WINDOW].flat:
                counts[code] += 1
                maxima[row, code] = max(maxima[row, code], counts[code])
    return maxima


def _compute_ternary_patterns(grey: np.ndarray, radius: int) -> np.ndarray:
    """Return SILTP codes: whether each of four neighbours at `radius` is darker, within `TOLERANCE`, or brighter."""
    padded = np.pad(grey, radius, mode="edge")
    height, width = grey.shape
    codes = np.zeros(grey.shape, np.intp)
    for top, left in ((radius, 2 * radius), (0, radius), (radius, 0), (2 * radius, radius)):
        neighbour = padded[top : top + height, left : left + width]
        codes = 3 * codes + (neighbour < (1 - TOLERANCE) * grey) + 2 * (neighbour > (1 + TOLERANCE) * grey)
    return codes


def _build_pyramid(image: np.ndarray) -> list[np.ndarray]:
    return [cv2.resize(image, None, fx=0.5**n, fy=0.5**n, interpolation=cv2.INTER_AREA) for n in range(SCALES)]


class LOMO(Descriptor):
    """An HSV histogram after Retinex and two texture histograms, each the maximum along a row of windows."""

    blocks = (40 * (512 + 2 * 81),)
    heights = np.concatenate([compute_bin_centres(rows).repeat(bins) for bins in (512, 81, 81) for rows in (24, 11, 5)])

    def describe(self, image: np.ndarray) -> np.ndarray:
        colours = _build_pyramid(cv2.cvtColor(apply_retinex(image, keep_colour=True), cv2.COLOR_RGB2HSV_FULL))
        greys = _build_pyramid(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32))
        parts = [[_compute_row_maxima(assign_colour_bins(level), 512) for level in colours]]
        parts += [
            [_compute_row_maxima(_compute_ternary_patterns(level, radius), 81) for level in greys] for radius in (3, 5)
        ]
        return np.concatenate([l2_normalise(np.log1p(np.concatenate(part).ravel())) for part in parts])
