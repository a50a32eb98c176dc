"""The bridge: gallery images that are downscaled and compressed to match the probes.

Nuisance copies also jitter the box and the lighting.
"""

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image, JpegImagePlugin

from cmae_reid import tuning
from cmae_reid.arrays import count_pixels
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.images import read_crop, read_image
from cmae_reid.data.samples import Sample
from cmae_reid.serialization.schema import BridgeState

MAX_JPEG_HEADERS = 100  # The maximum number of probe files whose JPEG settings are read.


def create_image_rng(image: np.ndarray) -> np.random.Generator:
    """Return a generator that is seeded by this image's pixels only, not by its index or by any probe."""
    return np.random.default_rng(zlib.crc32(image.tobytes()))


@dataclass(frozen=True)
class Bridge:
    """Downscales to one of the training probes' `areas`, in pixels, or else by one of the `scales`.

    Attributes:
        jpeg: Pillow's `qtables` and `subsampling`, as the probes' files have them, or None.
        enlargement: The factor by which the probes' area was upscaled before they were read.
    """

    scales: list[float]
    areas: list[float]
    jpeg: dict[str, Any] | None = None
    enlargement: float = 1.0

    @classmethod
    def from_probes(cls, probes: Sequence[Sample], areas: Sequence[float]) -> Bridge:
        """Create a bridge from training `probes` at their native resolution, and their `areas` in pixels."""
        quantiles = (np.arange(tuning.BRIDGE_SIZES) + 0.5) / tuning.BRIDGE_SIZES
        return cls([], np.quantile(areas, quantiles, method="nearest").tolist(), find_median_jpeg_settings(probes))

    @classmethod
    def from_scales(
        cls, scales: Sequence[float], probes: Sequence[Sample], gallery_area: float, probe_areas: Sequence[float]
    ) -> Bridge:
        """Create a bridge from the user's `scales`. Probes far larger than those imply are treated as upscaled."""
        bridge_area = gallery_area / cls(list(scales), []).get_scale(gallery_area) ** 2
        enlargement = float(np.median(probe_areas)) / bridge_area if len(probes) else 1.0
        if enlargement >= tuning.ENLARGED_AREA:  # Any compression followed the upscaling, and lost little detail.
            return cls(list(scales), [], None, enlargement)
        return cls(list(scales), [], find_median_jpeg_settings(probes))

    def to_state(self) -> BridgeState:
        return {"scales": self.scales, "areas": self.areas, "jpeg": self.jpeg, "enlargement": self.enlargement}

    @classmethod
    def from_state(cls, state: BridgeState) -> Bridge:
        return cls(state["scales"], state["areas"], state["jpeg"], state["enlargement"])

    def get_scale(self, area: float, position: float = 0.5) -> float:
        """Return the scale for a gallery image of `area` pixels. `position`, from 0 to 1, selects among the scales."""
        choices = sorted(self.scales) or [max(1, (area / small) ** 0.5) for small in self.areas]
        return choices[min(int(position * len(choices)), len(choices) - 1)]

    def apply_median(self, image: np.ndarray) -> np.ndarray:
        """Return `image` downscaled by the median scale, for blending into its gallery code.

        It is never compressed, so that an exported graph can reproduce it.
        """
        return Degradation(self.get_scale(count_pixels(image))).shrink(image)

    def apply_random(self, image: np.ndarray) -> np.ndarray:
        """Return `image` downscaled by a random scale and compressed as the probes are, for training."""
        return self._degrade_image(image, self.get_scale(count_pixels(image), create_image_rng(image).random()))

    def apply_for_area(self, image: np.ndarray, area: float) -> np.ndarray:
        """Return `image` degraded to `area` pixels. Upscaled probes have no known native area, so theirs is random."""
        if self.enlargement > 1:
            return self.apply_random(image)
        return self._degrade_image(image, max(1, (count_pixels(image) / area) ** 0.5))

    def _degrade_image(self, image: np.ndarray, scale: float) -> np.ndarray:
        small = Degradation(scale).shrink(image)
        if self.jpeg is None:
            return small
        file = io.BytesIO()
        Image.fromarray(small).save(file, "JPEG", **self.jpeg)
        return np.asarray(Image.open(file))


def find_median_jpeg_settings(probes: Sequence[Sample]) -> dict[str, Any] | None:
    """Return the JPEG settings of the probe file with the median quantisation, or None if it is not a JPEG."""
    settings = [_read_jpeg_settings(sample) for sample in probes[:: len(probes) // MAX_JPEG_HEADERS + 1]]
    settings.sort(key=lambda found: sum(found["qtables"][0]) if found else 0)
    return settings[len(settings) // 2] if settings else None


def _read_jpeg_settings(sample: Sample) -> dict[str, Any] | None:
    if sample.reader not in (read_image, read_crop):  # Another reader transforms the file's pixels.
        return None
    with Image.open(sample.key) as image:
        if not isinstance(image, JpegImagePlugin.JpegImageFile):
            return None
        tables = [list(table) for table in image.quantization.values()]
        return {"qtables": tables, "subsampling": JpegImagePlugin.get_sampling(image)}


def create_nuisance_copy(image: np.ndarray) -> np.ndarray:
    """Return a uint8 RGB copy of `image`, of the same shape, with a jittered box and lighting."""
    rng = create_image_rng(image)
    return _jitter_lighting(_jitter_box(image, rng), rng)


def _jitter_box(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = np.array(image.shape[1::-1])
    zoom = np.exp(rng.normal(0, tuning.NUISANCE_ZOOM))
    shift = size * (rng.normal(0, tuning.NUISANCE_SHIFT) + (1 - zoom) / 2)
    affine = np.column_stack([np.diag(zoom), shift])
    return cv2.warpAffine(image, affine, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def _jitter_lighting(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def sample_light(rows: int, columns: int) -> np.ndarray:
        brightness = rng.normal(0, tuning.NUISANCE_LIGHT, (rows, columns, 1))
        return brightness + rng.normal(0, tuning.NUISANCE_TINT, (rows, columns, 3))

    uneven = cv2.resize(sample_light(3, 2) + sample_light(1, 1), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    gamma, saturation = np.exp(rng.normal(0, tuning.NUISANCE_TONE, 2))
    lit = (image / 255) ** gamma * np.exp(uneven)
    grey = lit.mean(axis=2, keepdims=True)
    return (255 * (grey + saturation * (lit - grey))).clip(0, 255).astype(np.uint8)
