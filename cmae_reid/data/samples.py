"""`Sample` and `Source`: images or feature rows with their labels, and batched reading of images."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cmae_reid.arrays import count_pixels
from cmae_reid.data.images import InMemoryImage, convert_to_crop, read_image, read_image_area
from cmae_reid.errors import ImageError, InputError
from cmae_reid.parallel import BATCH_SIZE, map_batches

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Sample:
    """One crop of one person. An unknown label is None.

    Attributes:
        key: The absolute path of the image, or the name of a row of features.
        pid: The person id, which is shared by all cameras.
        camid: The camera.
        track: The id of a sequence of crops of one person. It is unique only within its camera and domain.
        time: The capture time, as a Unix timestamp.
        reader: Returns the image for `key`. A benchmark's reader may downscale it, align a face or synthesise it.
        start_time, end_time: The times of the track's first and last box, which need not have a crop.
        frame_span: The track's video, and the numbers of its first and last frame in that video, inclusive.
    """

    key: str
    pid: str | None = None
    camid: str | None = None
    track: str | None = None
    time: float | None = None
    reader: Callable[[Path], np.ndarray] = read_image
    start_time: float | None = None
    end_time: float | None = None
    frame_span: tuple[str, int, int] | None = None

    def read(self) -> np.ndarray:
        """Return the (height, width, 3) uint8 RGB image, at its native resolution."""
        return self.reader(Path(self.key))

    @property
    def is_in_memory(self) -> bool:
        """Whether the image is from a table's column `image`, so that `key` is not its path."""
        return isinstance(self.reader, InMemoryImage)

    def read_area(self) -> int:
        """Return the image's number of pixels, without decoding it."""
        return self.reader.area if isinstance(self.reader, InMemoryImage) else read_image_area(Path(self.key))


@dataclass(frozen=True)
class Source:
    """Samples that are either images, or the rows of `features`, of shape (samples, values).

    `model_id` is set if the file declares that its rows are that model's codes.
    """

    samples: Sequence[Sample]
    features: np.ndarray | None = None
    model_id: str | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def subset(self, rows: Sequence[int] | np.ndarray) -> Source:
        """Return the samples at the ascending indices `rows`. Selecting every row makes no copy."""
        if len(rows) == len(self):
            return self
        features = None if self.features is None else self.features[np.array(rows, int)]
        return Source([self.samples[row] for row in rows], features, self.model_id)

    def read_areas(self) -> list[int | None]:
        """Return each sample's number of pixels, or None for a row of features or an unreadable image."""
        areas: list[int | None] = [None] * len(self)
        for row, sample in enumerate(self.samples if self.features is None else ()):
            with suppress(ImageError):
                areas[row] = sample.read_area()
        return areas

    def sort_samples(self) -> Source:
        """Return the samples by camera, track and time, so that no result depends on the order of a file's rows."""

        def get_sort_key(row: int) -> tuple[str, str, float, str | bytes]:
            sample = self.samples[row]
            content = sample.key if self.features is None else self.features[row, :16].tobytes()
            return sample.camid or "", sample.track or "", sample.time or 0, content

        rows = sorted(range(len(self)), key=get_sort_key)
        if rows == list(range(len(self))):
            return self
        features = None if self.features is None else self.features[rows]
        return Source([self.samples[row] for row in rows], features, self.model_id)

    def describe(self) -> str:
        """Return a one-line summary of the sample and label counts."""
        parts = [f"{len(self):,} images"]
        if self.features is not None:
            parts = [f"{len(self):,} rows of {self.features.shape[1]:,} features"]
        counts = {
            "people": len({sample.pid for sample in self.samples} - {None}),
            "tracks": len({(sample.camid, sample.track) for sample in self.samples if sample.track is not None}),
            "camera(s)": len({sample.camid for sample in self.samples} - {None}),
            "unlabelled": sum(sample.pid is None for sample in self.samples),
        }
        return ", ".join(parts + [f"{count:,} {name}" for name, count in counts.items() if count])


def group_by_track(samples: Sequence[Sample]) -> list[list[int]]:
    """Return each track's row indices, in order of first appearance. A sample without a track is a singleton."""
    tracks: dict[object, list[int]] = {}
    for row, sample in enumerate(samples):
        name = row if sample.track is None else (sample.camid, sample.track)
        tracks.setdefault(name, []).append(row)
    return list(tracks.values())


def compute_track_means(codes: np.ndarray, groups: Sequence[Sequence[int]]) -> np.ndarray:
    """Return (groups, dim) mean codes. A mean ranks a gallery as its rows' mean squared distance does."""
    return np.array([codes[list(rows)].mean(axis=0) for rows in groups], np.float32).reshape(-1, codes.shape[1])


@dataclass(frozen=True)
class ImageBatch:
    """The (n, ...) result of a function for the samples at `indices`, and a message for each unreadable sample."""

    indices: list[int]
    values: np.ndarray
    failures: list[str]


ImageFunction = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class CameraFunction:
    """An `ImageFunction` that also takes each image's `camid`, and prefers batches of `batch_size`."""

    function: Callable[[list[np.ndarray], list[str | None]], np.ndarray]
    batch_size: int = BATCH_SIZE


@dataclass(frozen=True)
class CameraImage:
    """An input of `map_images`, with its camera id."""

    image: Any
    camid: Any

    def read(self) -> np.ndarray:
        return self.image.read() if isinstance(self.image, Sample) else convert_to_crop(self.image)


def _read_and_apply(
    function: ImageFunction | CameraFunction, skip_unreadable: bool, items: Sequence[tuple[int, Any]]
) -> ImageBatch:
    indices, images, camids, failures = [], [], [], []
    for index, item in items:
        try:
            readable = item if isinstance(item, Sample | CameraImage) else CameraImage(item, None)
            images.append(readable.read())
            indices.append(index)
            camids.append(readable.camid)
        except ImageError as error:
            if not skip_unreadable:
                raise
            failures.append(str(error))
    values = function.function(images, camids) if isinstance(function, CameraFunction) else function(images)
    return ImageBatch(indices, np.asarray(values), failures)


def iterate_image_batches(
    function: ImageFunction | CameraFunction,
    items: Iterable[tuple[int, Any]],
    description: str,
    scheduler: str | None = None,
    skip_unreadable: bool = False,
) -> Iterator[ImageBatch]:
    """Decode the images and apply `function` to them, a batch at a time, on every core or on a Dask cluster.

    Args:
        items: Pairs of an index and a sample, a path, a Pillow image or an RGB array.
        description: The label of the progress bar.
    """
    job, batch_size = partial(_read_and_apply, function, skip_unreadable), getattr(function, "batch_size", BATCH_SIZE)
    return map_batches(job, list(items), description, scheduler, batch_size)


def map_images(
    function: ImageFunction | CameraFunction,
    images: Sequence[Any],
    description: str = "Extracting features",
    scheduler: str | None = None,
) -> np.ndarray:
    """Return (images, ...): the results of `iterate_image_batches` in one array."""
    values = None
    for batch in iterate_image_batches(function, enumerate(images), description, scheduler):
        if values is None:
            values = np.empty((len(images), *batch.values.shape[1:]), batch.values.dtype)
        values[batch.indices] = batch.values
    return _read_and_apply(function, False, []).values if values is None else values


def check_readable(source: Source, min_count: int, description: str) -> None:
    """Raise an `InputError` unless `min_count` of the images decode. It reads no more of them than it needs."""
    readable_count, first_failure = 0, ""
    for sample in source.samples:
        try:
            sample.read()
        except ImageError as error:
            first_failure = first_failure or f" {error}"
            continue
        readable_count += 1
        if readable_count >= min_count:
            return
    raise InputError(f"Too few {description}: {readable_count}. Give at least {min_count}.{first_failure}")


def measure_areas(source: Source, skip_unreadable: bool) -> tuple[Source, np.ndarray]:
    """Return the readable samples, and the (n,) number of pixels in each. Skipped samples are logged."""

    def count_batch_pixels(images: list[np.ndarray]) -> np.ndarray:
        return np.array([count_pixels(image) for image in images])

    indices, areas = [], []
    for batch in iterate_image_batches(
        count_batch_pixels, enumerate(source.samples), "Measuring images", None, skip_unreadable
    ):
        indices += batch.indices
        areas += batch.values.tolist()
        for failure in batch.failures:
            log.warning(f"Left out: {failure}")
    return source.subset(indices), np.array(areas)
