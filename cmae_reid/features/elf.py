"""The ensemble of localised features (Gray and Tao, ECCV 2008), the paper's image descriptor."""

import cv2
import numpy as np

from cmae_reid.arrays import compute_bin_centres
from cmae_reid.features.base import HEIGHT, Descriptor

STRIPES, CHANNELS, BINS = 6, 29, 16
GABOR = ((0.3, 4, 2), (0.3, 8, 2), (0.4, 4, 1), (0.4, 8, 1))  # Aspect, wavelength and variance.
SCHMID = [(sigma, tau) for sigma, maximum in ((2, 1), (4, 2), (6, 3), (8, 3), (10, 4)) for tau in range(1, maximum + 1)]


def _build_filters() -> list[np.ndarray]:
    kernels = [
        cv2.getGaborKernel((15, 15), np.sqrt(variance), angle, wavelength, aspect, 0)
        for aspect, wavelength, variance in GABOR
        for angle in (0, np.pi / 2)
    ]
    for sigma, tau in SCHMID:
        radius = np.hypot(*np.mgrid[-2 * sigma : 2 * sigma + 1, -2 * sigma : 2 * sigma + 1])
        kernels.append(np.cos(np.pi * tau * radius / sigma) * np.exp(-0.5 * (radius / sigma) ** 2))
    centred = (kernel - kernel.mean() for kernel in kernels)
    return [(kernel / abs(kernel).sum()).astype(np.float32) for kernel in centred]


_FILTERS = _build_filters()
_OFFSETS = ((np.arange(HEIGHT) * STRIPES // HEIGHT)[:, None] * CHANNELS + np.arange(CHANNELS)[:, None, None]) * BINS


class ELF(Descriptor):
    """Square roots of the histograms of 8 colour and 21 texture channels, in 6 stripes."""

    blocks = (STRIPES * CHANNELS * BINS,)
    heights = compute_bin_centres(STRIPES).repeat(CHANNELS * BINS)

    def describe(self, image: np.ndarray) -> np.ndarray:
        luma, *chroma = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
        hue, saturation, _ = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL))
        textures = ((cv2.filter2D(luma, cv2.CV_32F, kernel) + 128).clip(0, 255) for kernel in _FILTERS)
        channels = np.array([*cv2.split(image), luma, *chroma, hue, saturation, *textures], np.uint8)
        return np.sqrt(np.bincount((channels // (256 // BINS) + _OFFSETS).ravel(), minlength=self.blocks[0]))
