"""The training input: decoded images in a temporary file, batches, and augmentation."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from cmae_reid.backbones.network import Preprocessing
from cmae_reid.data.samples import Sample, iterate_image_batches
from cmae_reid.paths import get_cache_directory
from cmae_reid.refinement import flip_and_shift
from cmae_reid.serialization.atomic_write import translate_write_errors

BATCH_SIZE, IMAGES_PER_VIEW = 64, 2
MAX_SHIFT = 0.06  # Of the height and of the width.
ERASE_PROBABILITY, ERASED_HEIGHTS, ERASED_WIDTHS, ERASED_VALUE = 0.25, (0.15, 0.5), (0.3, 0.9), 115


class ImageFile:
    """The samples' images at the training size, in an unnamed file that is deleted even if the process is killed.

    It is in the cache directory, because the temporary directory may be held in memory.

    Attributes:
        size: The images' (height, width).
        digest: A hash of all the pixels.
    """

    def __init__(self, samples: Sequence[Sample], preprocessing: Preprocessing) -> None:
        self.size, digest = preprocessing.size, xxhash.xxh3_128()
        with translate_write_errors(get_cache_directory() / "training images"):
            self._file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115
            for batch in iterate_image_batches(preprocessing.resize_images, enumerate(samples), "Decoding images"):
                self._file.write(batch.values.data)
                digest.update(batch.values.data)
            self._file.flush()
        self.digest = digest.hexdigest()

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, height, width, 3) bytes."""
        images = np.empty((len(rows), *self.size, 3), np.uint8)
        for row, image in zip(rows.tolist(), images, strict=True):
            self._file.seek(row * image.nbytes)
            self._file.readinto(image.data)
        return images

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Views:
    """The training samples by view, which is one person on one camera.

    Attributes:
        people, cameras: (views,) indices.
        rows: The samples of each view.
    """

    people: np.ndarray
    cameras: np.ndarray
    rows: list[np.ndarray]

    @classmethod
    def from_samples(cls, rows: np.ndarray, people: np.ndarray, cameras: np.ndarray) -> Self:
        """Group `rows`, which index the (samples,) `people` and `cameras`."""
        pairs = np.column_stack([people[rows], cameras[rows]])
        pairs, views, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
        view_rows = np.split(rows[np.argsort(views, kind="stable")], np.cumsum(counts)[:-1])
        return cls(pairs[:, 0], pairs[:, 1], view_rows)

    def draw_batch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return IMAGES_PER_VIEW consecutive samples for each of some distinct views, and those views.

        Views are drawn uniformly, so a long track has no more weight than a short one.
        """
        views = rng.choice(len(self.rows), min(len(self.rows), BATCH_SIZE // IMAGES_PER_VIEW), replace=False)
        return np.concatenate([np.resize(rng.permutation(self.rows[view]), IMAGES_PER_VIEW) for view in views]), views


def augment_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (images, height, width, 3) bytes, each randomly flipped, shifted and erased."""
    _, height, width, _ = images.shape
    augmented = np.empty_like(images)
    for image, result in zip(images, augmented, strict=True):
        result[:] = flip_and_shift(image, MAX_SHIFT, rng)
        if rng.random() < ERASE_PROBABILITY:
            rows, columns = int(rng.uniform(*ERASED_HEIGHTS) * height), int(rng.uniform(*ERASED_WIDTHS) * width)
            top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
            result[top : top + rows, left : left + columns] = ERASED_VALUE
    return augmented
