"""Loaders for the public data sets: VIPeR, CAVIAR4REID, Market-1501 and UB KinFace."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cmae_reid.data.directory_layout import parse_file_name
from cmae_reid.data.images import find_images
from cmae_reid.data.samples import Sample
from cmae_reid.datasets.trials import (
    Benchmark,
    Trial,
    create_cross_resolution_benchmark,
    create_single_shot_samples,
    downscale_probes,
    find_dataset_directory,
    format_scaled_title,
    list_paired_files,
    split_by_identity,
    split_into_folds,
)
from cmae_reid.errors import InputError

VIPER_CREDIT = "Images: VIPeR (Gray, Brennan and Tao, PETS 2007), for research use."


def list_viper_files(root: Path) -> list[list[Path]]:
    """Return the image paths of camera A and of camera B, each sorted by person."""
    directory = find_dataset_directory(root, ("viper", "VIPeR"), "cam_a", "VIPeR")
    return list_paired_files([directory / "cam_a", directory / "cam_b"])


def load_viper(root: Path, scales: Sequence[float], seed: int = 0) -> Benchmark:
    """Load VIPeR with camera A as the gallery and camera B, always downscaled by `scales`, as the probes."""
    gallery, probes = map(create_single_shot_samples, list_viper_files(root))
    return create_cross_resolution_benchmark("VIPeR", VIPER_CREDIT, gallery, probes, scales, seed)


CAVIAR_CREDIT = "Images: CAVIAR4REID (Cheng et al., BMVC 2011), from the EC's CAVIAR project, for research use."
NEAR_IMAGES = 10  # A person's first ten images are from the near camera, and any others from the far one.
GALLERIES = 10


def list_caviar_samples(root: Path) -> tuple[list[Sample], list[Sample]]:
    """Return the near and the far samples of the people who appear on both cameras."""
    near, far = [], []
    for path in find_images(find_dataset_directory(root, ("caviar", "CAVIARa"), "0001001.*", "CAVIAR")):
        if len(path.stem) != 7 or not path.stem.isdecimal():
            raise InputError(f"{path} is not named by a person's four digits and an image's three. Remove it.")
        person, number = path.stem[:4], int(path.stem[4:])
        if number <= NEAR_IMAGES:
            near.append(Sample(str(path), person, "near"))
        else:
            far.append(Sample(str(path), person, "far"))
    far_pids = {sample.pid for sample in far}
    return [sample for sample in near if sample.pid in far_pids], far


def load_caviar(root: Path, seed: int = 0) -> Benchmark:
    """Load CAVIAR. Every far image is a probe, against ten galleries of one random near image per test person."""
    near, far = list_caviar_samples(root)

    def create_trial(number: int) -> Trial:
        split = split_by_identity(near, far, seed, number)
        rows_by_pid = defaultdict(list)
        for row, sample in enumerate(split.gallery):
            rows_by_pid[sample.pid].append(row)
        rng = np.random.default_rng([seed, number, 1])
        galleries = [np.array([rng.choice(rows) for rows in rows_by_pid.values()]) for _ in range(GALLERIES)]
        return replace(split, galleries=galleries)

    return Benchmark("CAVIAR", CAVIAR_CREDIT, create_trial)


MARKET_CREDIT = "Images: Market-1501 (Zheng et al., ICCV 2015), for research use."


def _list_market_samples(directory: Path) -> list[Sample]:
    """Return the samples in `directory`, without junk images (person id -1). Distractors are kept, unlabelled."""
    samples = []
    for path in find_images(directory):
        if (named := parse_file_name(path.name)) is None:
            raise InputError(f"{path} is not named as Market-1501's images are. Remove it.")
        if not path.name.startswith("-1_"):
            samples.append(Sample(str(path), named.pid, named.camid))
    return samples


def load_market1501(root: Path, scales: Sequence[float], seed: int = 0) -> Benchmark:
    """Load Market-1501. Every camera is in both domains, so a training image is also a probe, downscaled."""
    directory = find_dataset_directory(
        root, ("market1501", "Market-1501-v15.09.15"), "bounding_box_train", "Market-1501"
    )
    train, query, gallery = (
        _list_market_samples(directory / name) for name in ("bounding_box_train", "query", "bounding_box_test")
    )
    small = downscale_probes([*train, *query], scales, seed)
    only_split = Trial(train, small[: len(train)], gallery, small[len(train) :])
    return Benchmark(format_scaled_title("Market-1501", scales), MARKET_CREDIT, lambda _: only_split)


KINFACE_CREDIT = (
    "Images: UB KinFace (Shao, Xia and Fu, 2011), for research use. "
    "A score of this accuracy is a research result, and no evidence about any real family."
)


def list_kinface_files(root: Path) -> list[list[Path]]:
    """Return the image paths of the old parents, the young parents and the children, each sorted by family."""
    directory = find_dataset_directory(root, ("ub_kinface", "KinFace_V2"), "01", "UB KinFace")
    return list_paired_files(directory / name for name in ("03", "02", "01"))


def load_ub_kinface(root: Path, read_face: Callable[[Path], np.ndarray], seed: int = 0) -> Benchmark:
    """Load UB KinFace: old parents are the gallery, children the probes, and young parents the training bridge."""
    old, young, child = (create_single_shot_samples(paths, read_face) for paths in list_kinface_files(root))

    def create_trial(number: int) -> Trial:
        split = split_into_folds(len(old), seed, number)
        train_old, train_young, train_child = (
            [domain[family] for family in split.train] for domain in (old, young, child)
        )
        test_old, test_child = ([domain[family] for family in split.test] for domain in (old, child))
        return Trial(train_old, train_child, test_old, test_child, train_bridge=train_young)

    return Benchmark("UB KinFace", KINFACE_CREDIT, create_trial, kinship=True)
