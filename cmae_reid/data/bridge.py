"""Making the bridge: gallery images that are downscaled and compressed as the probes are.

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

MAX_JPEG_HEADERS = 100  # How many probes' files are asked how they were compressed.


def create_image_rng(image: np.ndarray) -> np.random.Generator:
    """Return a generator that is seeded by this image's pixels only, not by its index or by any probe."""
    return np.random.default_rng(zlib.crc32(image.tobytes()))


@dataclass(frozen=True)
class Bridge:
    """Shrinks to one of the `areas` that the training probes have, in pixels, or else by one of the `scales`.

    Attributes:
        jpeg: Pillow's `qtables` and `subsampling`, as the probes' files have them, or None.
        enlargement: How many times the probes' area was enlarged before we got them.
    """

    scales: list[float]
    areas: list[float]
    jpeg: dict[str, Any] | None = None
    enlargement: float = 1.0

    @classmethod
    def from_probes(cls, probes: Sequence[Sample], areas: Sequence[float]) -> Bridge:
        """From training probes at their own size, and their areas."""
        quantiles = (np.arange(tuning.BRIDGE_SIZES) + 0.5) / tuning.BRIDGE_SIZES
        return cls([], np.quantile(areas, quantiles, method="nearest").tolist(), find_median_jpeg_settings(probes))

    @classmethod
    def from_scales(
        cls, scales: Sequence[float], probes: Sequence[Sample], gallery_area: float, probe_areas: Sequence[float]
    ) -> Bridge:
        """From scales that the user gave. Probes far larger than those make them must have been enlarged."""
        bridge_area = gallery_area / cls(list(scales), []).get_scale(gallery_area) ** 2
        enlargement = float(np.median(probe_areas)) / bridge_area if len(probes) else 1.0
        if enlargement >= tuning.ENLARGED_AREA:  # Then any compression came after that, and did little harm.
            return cls(list(scales), [], None, enlargement)
        return cls(list(scales), [], find_median_jpeg_settings(probes))

    def to_state(self) -> BridgeState:
        return {"scales": self.scales, "areas": self.areas, "jpeg": self.jpeg, "enlargement": self.enlargement}

    @classmethod
    def from_state(cls, state: BridgeState) -> Bridge:
        return cls(state["scales"], state["areas"], state["jpeg"], state["enlargement"])

    def get_scale(self, area: float, position: float = 0.5) -> float:
        """For a gallery image of this area. `position` runs from 0 to 1 over the choices."""
        choices = sorted(self.scales) or [max(1, (area / small) ** 0.5) for small in self.areas]
        return choices[min(int(position * len(choices)), len(choices) - 1)]

    def apply_median(self, image: np.ndarray) -> np.ndarray:
        """The bridge at the middle choice, which is what a gallery code is blended with.

        It is never compressed, so that an exported graph can make it too.
        """
        return Degradation(self.get_scale(count_pixels(image))).shrink(image)

    def apply_random(self, image: np.ndarray) -> np.ndarray:
        """The bridge at a random choice, for training."""
        return self._degrade_image(image, self.get_scale(count_pixels(image), create_image_rng(image).random()))

    def apply_for_area(self, image: np.ndarray, area: float) -> np.ndarray:
        """The bridge of probes with so many pixels. Enlarged probes do not tell their own, so theirs is drawn."""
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
    """The settings of the probes' median file, by how coarsely they are compressed. None if that is not a JPEG."""
    settings = [_read_jpeg_settings(sample) for sample in probes[:: len(probes) // MAX_JPEG_HEADERS + 1]]
    settings.sort(key=lambda found: sum(found["qtables"][0]) if found else 0)
    return settings[len(settings) // 2] if settings else None


def _read_jpeg_settings(sample: Sample) -> dict[str, Any] | None:
    if sample.reader not in (read_image, read_crop):  # Another reader's image is not the file's.
        return None
    with Image.open(sample.key) as image:
        if not isinstance(image, JpegImagePlugin.JpegImageFile):
            return None
        tables = [list(table) for table in image.quantization.values()]
        return {"qtables": tables, "subsampling": JpegImagePlugin.get_sampling(image)}


def create_nuisance_copy(image: np.ndarray) -> np.ndarray:
    """RGB bytes of the same shape."""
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
