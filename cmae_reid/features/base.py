"""The `Descriptor` interface, and the resizing and illumination normalisation that descriptors share."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np

HEIGHT, WIDTH = 128, 48


class Descriptor:
    """Maps RGB images of any size to rows. `blocks` gives the widths of the parts that are normalised separately.

    Subclasses implement `describe` for one image at `size`, or override `__call__`. Several threads call them at once.
    """

    size: tuple[int, int] = (HEIGHT, WIDTH)
    blocks: tuple[int, ...]
    device = "cpu"

    @property
    def heights(self) -> np.ndarray:
        """The (width,) relative height of each value, from 0 at the top to 1, or NaN for a global value."""
        return np.full(sum(self.blocks), np.nan)

    def describe(self, image: np.ndarray) -> np.ndarray:
        """Return the (sum(blocks),) features of one (height, width, 3) RGB image, resized to `size`."""
        raise NotImplementedError

    def __call__(self, images: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([self.describe(resize_image(image, self.size)) for image in images], np.float32)

    def to_device(self, device: str) -> Descriptor:
        """Return the descriptor on "auto", "cpu", "cuda" or "cuda:N". One without a network stays on the CPU."""
        return self

    def state(self) -> dict[str, Any]:
        """Return the pretrained weights, if any. They are saved with a model, and restored as the keyword `state`."""
        return {}


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size`, (height, width), by area averaging if that is smaller, and otherwise bicubically."""
    shrinks = image.shape[0] * image.shape[1] > size[0] * size[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)


@cache
def _build_blur_matrix(length: int, sigma: float) -> np.ndarray:
    """Return the matrix of a Gaussian blur along one axis. For kernels this wide, it is faster than filtering."""
    offsets = np.arange(length)
    weights = np.exp(-0.5 * ((offsets[:, None] - offsets) / sigma) ** 2)
    weights[weights < 1e-12] = 0  # Subnormal numbers are slow.
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def apply_retinex(image: np.ndarray, keep_colour: bool) -> np.ndarray:
    """Return each pixel's log ratio to its surround, with ±2.2 standard deviations mapped to the uint8 range.

    With `keep_colour` the surround is grey, so a large coloured area keeps its hue. Otherwise each channel has its own,
    which also removes the illuminant's colour.
    """
    height, width = image.shape[:2]
    planes = image.transpose(2, 0, 1).astype(np.float32, order="C") + 1
    light = planes.mean(axis=0) if keep_colour else planes
    near, far = (_build_blur_matrix(height, sigma) @ light @ _build_blur_matrix(width, sigma).T for sigma in (5, 20))
    ratio = np.log(planes * planes / (near * far))
    scaled = (ratio - ratio.mean()) * (127.5 / 2.2 / max(float(ratio.std()), 1e-3)) + 128
    return cv2.merge(list(scaled.clip(0, 255).astype(np.uint8)))


def normalise_exposure(image: np.ndarray) -> np.ndarray:
    """Return `image` scaled to a mean of 110."""
    return cv2.convertScaleAbs(image, alpha=110 / max(float(image.mean()), 1))
