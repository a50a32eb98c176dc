"""The interface of a frozen network in either runtime, with its input preprocessing and output pooling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
from PIL import Image

from cmae_reid.arrays import compute_bin_centres, compute_centre_weights
from cmae_reid.backbones.insertion_points import InsertionPoint
from cmae_reid.serialization.schema import PreprocessingState

if TYPE_CHECKING:
    from cmae_reid.backbones.adapter import Adapter
    from cmae_reid.backbones.camera_adapter import CameraAdapter

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_INPUT_SIZE = (256, 128)
BatchFunction = Callable[[np.ndarray], list[np.ndarray]]
FeatureFunction = Callable[[Sequence[np.ndarray], np.ndarray], np.ndarray]
"""From RGB images at their own size, and their (images,) camera indices, to (images, width) features."""


def get_first_line(error: Exception) -> str:
    """Return the first line of another library's error message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@dataclass(frozen=True)
class Preprocessing:
    """How RGB bytes become a network's input: resized to (height, width), then (value / 255 − mean) / std."""

    size: Sequence[int]
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    bgr: bool = False
    channels_last: bool = False

    def resize_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return (images, height, width, 3) uint8, resized with Pillow's bilinear filter, as in torchreid and timm."""
        height, width = self.size
        return np.array([Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR) for image in images])

    def compute_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor and the offset of each channel's bytes, each of shape (3, 1, 1)."""
        mean, std = np.array([self.mean, self.std], np.float32).reshape(2, 3, 1, 1)
        return 1 / (255 * std), -mean / std

    def to_state(self) -> PreprocessingState:
        return {
            "size": self.size,
            "mean": self.mean,
            "std": self.std,
            "bgr": self.bgr,
            "channels_last": self.channels_last,
        }

    @classmethod
    def from_state(cls, state: PreprocessingState) -> Self:
        return cls(state["size"], state["mean"], state["std"], state["bgr"], state["channels_last"])


class Network(Protocol):
    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def outputs(self) -> Mapping[str, list[int]]:
        """The name of each output, and its shape for one image."""

    @property
    def insertion_points(self) -> Sequence[InsertionPoint]: ...

    @property
    def digest(self) -> str:
        """A hash of the architecture and the weights."""

    def compile_function(self, results: Sequence[str], start: InsertionPoint | None = None) -> BatchFunction:
        """Return the network, or a part of it, as a thread-safe function from one batch to a batch for each result.

        Args:
            results: The outputs or insertion points to return.
            start: The function takes the activations at this point. By default, resized images.
        """

    def compile_features(
        self,
        stripe_points: Sequence[InsertionPoint],
        stripes: int,
        adapters: Sequence[Adapter],
        camera_adapters: Sequence[CameraAdapter],
        precision: str,
    ) -> FeatureFunction:
        """Return the function that gives the embedding, then `pool_grid` of each of `stripe_points`.

        A runtime that lacks `precision` computes in float32.
        """


def _build_pooling_matrix(parts: int, length: int) -> np.ndarray:
    """Return the (parts, length) matrix that averages each part. As in adaptive pooling, parts may overlap."""
    weights = np.zeros((parts, length), np.float32)
    for part in range(parts):
        weights[part, part * length // parts : -(-(part + 1) * length // parts)] = 1
    return weights / weights.sum(axis=1, keepdims=True)


def build_grid_weights(height: int, width: int, rows: int, columns: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return (rows, height) and (width, columns) matrices that average a map. A single column is centre-weighted."""
    if columns > 1:
        return _build_pooling_matrix(rows, height), _build_pooling_matrix(columns, width).T
    centred = compute_centre_weights(compute_bin_centres(width), 0.25).astype(np.float32)
    return _build_pooling_matrix(rows, height), centred[:, None] / centred.sum()


def pool_grid(maps: np.ndarray, rows: int, columns: int = 1) -> np.ndarray:
    """Return the signed square roots of the grid means of `maps`, as (images, channels × rows × columns)."""
    down, across = build_grid_weights(maps.shape[2], maps.shape[3], rows, columns)
    pooled = np.array([down @ (image @ across) for image in maps]).reshape(len(maps), -1)
    return np.sign(pooled) * np.sqrt(np.abs(pooled))
