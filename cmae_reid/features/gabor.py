"""Gabor magnitudes of an aligned face, the paper's kinship descriptor."""

import cv2
import numpy as np
from scipy import fft

from cmae_reid.arrays import l2_normalise
from cmae_reid.features.base import Descriptor

SIDE, SCALES, DIRECTIONS, GRID = 64, 5, 8, 16
MARGIN = 16  # Keeps the filters from wrapping around the face.


def normalise_illumination(grey: np.ndarray) -> np.ndarray:
    """Apply Tan and Triggs (2010): gamma, a difference of Gaussians, and contrast equalisation with clipping."""
    bright = (grey.astype(np.float32) + 1) ** 0.2
    detail = cv2.GaussianBlur(bright, (0, 0), 1) - cv2.GaussianBlur(bright, (0, 0), 2)
    for ceiling in (np.inf, 10):
        detail /= max(np.mean(np.minimum(abs(detail), ceiling) ** 0.1) ** 10, 1e-6)
    return 10 * np.tanh(detail / 10)


def _build_spectra() -> np.ndarray:
    """Return the wavelets in the frequency domain: Gaussians half an octave apart, from a wavelength of 4 pixels."""
    frequencies = 2 * np.pi * fft.fftfreq(SIDE + 2 * MARGIN)
    plane = frequencies + 1j * frequencies[:, None]
    radii = np.pi / 2 / np.sqrt(2) ** np.arange(SCALES)
    peaks = np.outer(radii, np.exp(1j * np.pi * np.arange(DIRECTIONS) / DIRECTIONS)).reshape(-1, 1, 1)
    return np.exp(-2 * (np.pi * abs(plane / peaks - 1)) ** 2).astype(np.float32)


_SPECTRA = _build_spectra()


class Gabor(Descriptor):
    """5 scales × 8 directions, each pooled to 16 × 16, square-rooted, at unit length, and mirror-averaged."""

    size = SIDE, SIDE
    blocks = (SCALES * DIRECTIONS * GRID**2 // 2,)

    def describe(self, image: np.ndarray) -> np.ndarray:
        face = np.pad(normalise_illumination(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)), MARGIN)
        responses = abs(fft.ifft2(fft.fft2(face) * _SPECTRA)[:, MARGIN:-MARGIN, MARGIN:-MARGIN])
        pooled = responses.reshape(-1, GRID, SIDE // GRID, GRID, SIDE // GRID).mean(axis=(2, 4))
        maps = l2_normalise(np.sqrt(pooled).reshape(len(pooled), -1)).reshape(SCALES, DIRECTIONS, GRID, GRID)
        mirrored = maps[:, -np.arange(DIRECTIONS), :, ::-1]
        return (maps + mirrored)[..., : GRID // 2].ravel()  # The right half now repeats the left.
