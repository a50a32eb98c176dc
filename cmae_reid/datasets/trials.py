"""Benchmarks, which split their samples into training and test people for each trial."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from cmae_reid.data.degrade import degrade_sample, draw_probe_degradations
from cmae_reid.data.images import find_images, read_image
from cmae_reid.data.samples import Sample
from cmae_reid.errors import InputError

MIN_BENCHMARK_PEOPLE = 10
FOLDS = 5


@dataclass(frozen=True)
class Split:
    """Indices of the training and the test people."""

    train: np.ndarray
    test: np.ndarray


def split_in_half(people: int, seed: int, trial: int) -> Split:
    order = np.random.default_rng([seed, trial]).permutation(people)
    return Split(np.sort(order[: people // 2]), np.sort(order[people // 2 :]))


def split_into_folds(people: int, seed: int, trial: int) -> Split:
    """Return one fold. Trials 0 to 4 are the folds of one partition, 5 to 9 those of the next, and so on."""
    order = np.random.default_rng([seed, trial // FOLDS]).permutation(people)
    test = np.sort(np.array_split(order, FOLDS)[trial % FOLDS])
    return Split(np.setdiff1d(order, test), test)


def find_dataset_directory(root: Path, nested: Sequence[str], content_pattern: str, name: str) -> Path:
    """Return a data set's directory, given any ancestor up to the torchreid data root. `content_pattern` is a glob."""
    for skipped in range(len(nested) + 1):
        directory = root.expanduser().joinpath(*nested[skipped:])
        if any(directory.glob(content_pattern)):
            return directory
    raise InputError(
        f"{name} is not in {root}: expected {Path(*nested, content_pattern)} there. See the README to get it."
    )


def list_paired_files(directories: Iterable[Path]) -> list[list[Path]]:
    """Return one image per person for each directory, sorted by person. A file's name starts with that number."""
    views: Mapping[Path, dict[int, Path]] = {directory: {} for directory in directories}
    for directory, view in views.items():
        for path in find_images(directory):
            if not (number := path.stem.partition("_")[0]).isdecimal():
                raise InputError(f"{path} does not start with a person's number. Rename or remove it.")
            if view.setdefault(int(number), path) != path:
                raise InputError(f"{view[int(number)]} and {path} show the same person. Keep one.")
    all_people = {person: path for view in views.values() for person, path in view.items()}
    for directory, view in views.items():
        if missing := all_people.keys() - view.keys():
            raise InputError(
                f"{all_people[min(missing)]} has no partner in {directory}. Restore that or remove this one."
            )
    if len(all_people) < MIN_BENCHMARK_PEOPLE:
        raise InputError(
            f"Too few people in {directory.parent}: {len(all_people)}. At least {MIN_BENCHMARK_PEOPLE} are needed."
        )
    return [[view[person] for person in sorted(view)] for view in views.values()]


Supervision = Literal["all", "tracks", "none"]


@dataclass(frozen=True)
class Trial:
    """The training people's samples, and the test people's.

    Attributes:
        train_bridge: Real images in the probes' domain, row for row with `train_gallery`. If None, that is downscaled.
        galleries: Indices into `gallery`. If there are any, each is ranked by itself and the scores are averaged.
    """

    train_gallery: Sequence[Sample]
    train_probes: Sequence[Sample]
    gallery: Sequence[Sample]
    probes: Sequence[Sample]
    train_bridge: Sequence[Sample] | None = None
    galleries: Sequence[np.ndarray] = ()

    def mask_labels(self, labels: Supervision) -> Trial:
        """Return the trial with `mask_sample` applied to its training samples."""
        gallery, probes = (
            [mask_sample(s, labels) for s in domain] for domain in (self.train_gallery, self.train_probes)
        )
        return replace(self, train_gallery=gallery, train_probes=probes)


def mask_sample(sample: Sample, labels: Supervision) -> Sample:
    """Return `sample` with its pid ("all"), only its track ("tracks") or neither. The track defaults to the pid."""
    if labels == "all":
        return sample
    return replace(sample, pid=None, track=(sample.track or sample.pid) if labels == "tracks" else None)


@dataclass(frozen=True)
class Benchmark:
    """A data set's trials. `get_trial` takes a trial's number. With `kinship`, verification is scored too."""

    title: str
    credit: str
    get_trial: Callable[[int], Trial]
    kinship: bool = False


def create_single_shot_samples(
    paths: Sequence[Path], reader: Callable[[Path], np.ndarray] = read_image
) -> list[Sample]:
    """Return one sample per path, with its index as the pid."""
    return [Sample(str(path), f"{person:04}", reader=reader) for person, path in enumerate(paths)]


def split_by_identity(gallery: Sequence[Sample], probes: Sequence[Sample], seed: int, number: int) -> Trial:
    """Return a trial that trains on half the people. Unlabelled images may show test people, so are not trained on."""
    in_gallery, in_probes = (
        {sample.pid for sample in domain if sample.pid is not None} for domain in (gallery, probes)
    )
    if len(in_gallery & in_probes) < MIN_BENCHMARK_PEOPLE:
        raise InputError(
            f"Too few people are labelled in both domains: {len(in_gallery & in_probes)}. "
            f"A benchmark needs {MIN_BENCHMARK_PEOPLE}."
        )
    training: set[str | None] = set()
    for people in (sorted(in_gallery & in_probes), sorted(in_gallery ^ in_probes)):
        training.update(people[index] for index in split_in_half(len(people), seed, number).train)
    return Trial(
        [sample for sample in gallery if sample.pid in training],
        [sample for sample in probes if sample.pid in training],
        [sample for sample in gallery if sample.pid not in training],
        [sample for sample in probes if sample.pid not in training and sample.pid is not None],
    )


def downscale_probes(probes: Sequence[Sample], scales: Sequence[float], seed: int) -> list[Sample]:
    """Return `probes`, each downscaled by a random one of `scales`."""
    return list(map(degrade_sample, probes, draw_probe_degradations(scales, len(probes), seed), strict=True))


def format_scaled_title(title: str, scales: Sequence[float]) -> str:
    return f"{title}, probes shrunk by {'/'.join(f'{scale:g}' for scale in scales)}"


def create_cross_resolution_benchmark(
    title: str, credit: str, gallery: Sequence[Sample], probes: Sequence[Sample], scales: Sequence[float], seed: int
) -> Benchmark:
    """Create a benchmark from two high-resolution views, of which `probes` is always downscaled by `scales`."""
    small = downscale_probes(probes, scales, seed)
    return Benchmark(
        format_scaled_title(title, scales), credit, lambda number: split_by_identity(gallery, small, seed, number)
    )
