"""Joint colour histograms over horizontal stripes. They are the features that blur affects least."""

import cv2
import numpy as np

from cmae_reid.arrays import compute_bin_centres, compute_centre_weights, l2_normalise
from cmae_reid.features.base import HEIGHT, WIDTH, Descriptor, apply_retinex, normalise_exposure
from cmae_reid.jit import compile_function

STRIPES, BINS = 8, 512
_WEIGHTS = compute_centre_weights(compute_bin_centres(WIDTH), 11 / WIDTH)
# Clothes use only the middle of Lab's a and b axes, so those are stretched four times.
_STRETCH = np.stack([np.arange(256), *[(np.arange(256) * 4 - 384).clip(0, 255)] * 2], axis=-1).astype(np.uint8)[None]
# Bins are smoothed along every axis, so a small change of colour is a small change of histogram.
_SPREAD = cv2.sepFilter2D(
    np.eye(8, dtype=np.float32), -1, cv2.getGaussianKernel(3, 0.5), np.ones(1), borderType=cv2.BORDER_REFLECT
)
_SPREAD_TWICE = np.kron(_SPREAD, _SPREAD)


@compile_function()
def _compute_histograms(image: np.ndarray) -> np.ndarray:
    """Return (stripes, 8, 8, 8) colour histograms, with each pixel weighted by its column."""
    counts = np.zeros((STRIPES, 8, 8, 8))
    for y in range(HEIGHT):
        cube = counts[y * STRIPES // HEIGHT]
        for x in range(WIDTH):
            cube[image[y, x, 0] >> 5, image[y, x, 1] >> 5, image[y, x, 2] >> 5] += _WEIGHTS[x]
    return counts


class ColourStripes(Descriptor):
    """HSV and Lab histograms under two illumination normalisations."""

    blocks = (4 * STRIPES * BINS,)
    heights = np.tile(compute_bin_centres(STRIPES).repeat(BINS), 4)

    def describe(self, image: np.ndarray) -> np.ndarray:
        histograms = [
            _compute_histograms(colours)
            for lit in (normalise_exposure(image), apply_retinex(image, keep_colour=False))
            for colours in (
                cv2.cvtColor(lit, cv2.COLOR_RGB2HSV_FULL),
                cv2.LUT(cv2.cvtColor(lit, cv2.COLOR_RGB2Lab), _STRETCH),
            )
        ]
        cubes = np.array(histograms, np.float32).reshape(-1, 8, 64)
        return l2_normalise(np.sqrt((_SPREAD @ cubes).reshape(-1, 64) @ _SPREAD_TWICE).reshape(4, -1)).ravel()
