"""Simulation of a low-resolution camera by downscaling and JPEG compression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from cmae_reid.data.samples import Sample
from cmae_reid.errors import InputError

MLR = (2.0, 3.0, 4.0)
MAX_SCALE = 64
KERNELS = {"area": cv2.INTER_AREA, "bilinear": cv2.INTER_LINEAR, "lanczos": cv2.INTER_LANCZOS4}


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Return a (height, width, 3) RGB image after a JPEG round trip."""
    _, data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))


@dataclass(frozen=True)
class Degradation:
    """Downscales width and height by `scale`, then compresses at the quality `jpeg`, unless that is None."""

    scale: float
    kernel: str = "area"
    jpeg: int | None = None

    def shrink(self, image: np.ndarray) -> np.ndarray:
        """Return the downscaled and optionally compressed `image`."""
        size = [max(1, round(length / self.scale)) for length in image.shape[1::-1]]
        small = cv2.resize(image, size, interpolation=KERNELS[self.kernel])
        return small if self.jpeg is None else compress_jpeg(small, self.jpeg)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Return the degraded `image`, upscaled to its original size."""
        return cv2.resize(self.shrink(image), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _read_degraded(reader: Callable[[Path], np.ndarray], degradation: Degradation, path: Path) -> np.ndarray:
    return degradation.shrink(reader(path))


def degrade_sample(sample: Sample, degradation: Degradation | float) -> Sample:
    """Return `sample` with a reader that applies `degradation`. A number is a scale."""
    if not isinstance(degradation, Degradation):
        degradation = Degradation(degradation)
    return replace(sample, reader=partial(_read_degraded, sample.reader, degradation))


def validate_scales(scale: float | Sequence[float] | None) -> tuple[float, ...]:
    """Return `scale` as a tuple of one or more values from 1 to `MAX_SCALE`, or raise `InputError`."""
    scales = tuple(map(float, np.atleast_1d([] if scale is None else scale)))
    if not scales or not all(1 <= value <= MAX_SCALE for value in scales):
        raise InputError(f"A scale must be from 1 to {MAX_SCALE}, but got {scale}. 8 shrinks each side to an eighth.")
    return scales


def draw_degradations(scales: Sequence[float], count: int, seed: int | Sequence[int]) -> list[Degradation]:
    """Return `count` degradations, each with a scale drawn from `scales`."""
    return [Degradation(float(scale)) for scale in np.random.default_rng(seed).choice(scales, count)]


def draw_probe_degradations(scales: Sequence[float], count: int, seed: int) -> list[Degradation]:
    """Return degradations for a benchmark's `count` probes. They depend on `seed`, and not on the trial."""
    return draw_degradations(scales, count, [seed, 0, 2])
