"""Probes from a camera that `fit` was not told about: python benchmarks/cameras.py [PART...]

A model that was told is fitted on probes degraded like the test probes. One that was not, on area-averaged probes.
"""

import shutil
from pathlib import Path

import numpy as np
from common import ROOT, SCRATCH, SEEDS, main, print_header, print_row
from PIL import Image

from cmae_reid import Matcher, evaluate
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.images import find_images, read_image
from cmae_reid.datasets.public import list_viper_files
from cmae_reid.datasets.trials import split_in_half
from cmae_reid.workflows.fit import fit

CAMERAS = {
    "area": ("area", None),
    "bilinear": ("bilinear", None),
    "Lanczos": ("lanczos", None),
    "JPEG 50": ("area", 50),
}
Shots = list[tuple[Path, int]]


def fit_model(gallery: Shots, probes: Shots, camera: Degradation) -> Matcher:
    shutil.rmtree(SCRATCH / "fit", ignore_errors=True)
    for domain, shots, degradation in (("gallery", gallery, Degradation(1)), ("probes", probes, camera)):
        for path, person in shots:
            (target := SCRATCH / "fit" / domain / str(person) / f"{path.stem}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(degradation.shrink(read_image(path))).save(target)
    return fit(SCRATCH / "fit" / "gallery", SCRATCH / "fit" / "probes").matcher


def compute_rank1(matcher: Matcher, gallery: Shots, probes: Shots, camera: Degradation) -> float:
    small = matcher.encode_probe([camera.shrink(read_image(path)) for path, _ in probes])
    sharp = matcher.encode_gallery([path for path, _ in gallery])
    return 100 * evaluate(small, sharp, *([person for _, person in domain] for domain in (probes, gallery))).cmc[0]


def compare_cameras(name: str, domains: list[Shots], scale: float) -> None:
    cameras = [Degradation(scale, *camera) for camera in CAMERAS.values()]
    labelled, unlabelled = [], []
    for seed in SEEDS:
        split = split_in_half(max(person for _, person in domains[0]) + 1, seed, 0)
        train, test = (
            [[shot for shot in domain if shot[1] in part] for domain in domains] for part in vars(split).values()
        )
        matchers = [fit_model(*train, camera) for camera in cameras]
        labelled.append(
            [compute_rank1(matcher, *test, camera) for matcher, camera in zip(matchers, cameras, strict=True)]
        )
        unlabelled.append([compute_rank1(matchers[0], *test, camera) for camera in cameras])
    print_row(
        name,
        *(f"{a:.1f} / {b:.1f}" for a, b in zip(np.mean(unlabelled, axis=0), np.mean(labelled, axis=0), strict=True)),
    )


def viper() -> None:
    compare_cameras(
        "VIPeR, scale 8", [list(zip(camera, range(632), strict=True)) for camera in list_viper_files(ROOT)], 8
    )


def pku() -> None:
    paths = [path for path in find_images(ROOT / "pku_reid" / "images") if path.stem[-1] in "1357"]
    people = sorted({path.name[:3] for path in paths})
    compare_cameras(
        "PKU-Reid, scale 4",
        [[(p, people.index(p.name[:3])) for p in paths if p.name[4:6] == cam] for cam in ("01", "02")],
        4,
    )


if __name__ == "__main__":
    print_header("Rank-1, not told / told", *CAMERAS)
    main(viper, pku)
