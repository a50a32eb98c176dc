"""Each job beside its best peer, in one run: python benchmarks/speed.py [PART...]"""

import json
import sys
from functools import cache, partial

import numpy as np
import torch
import torchreid
from common import (
    COMMAND,
    OSNET,
    ROOT,
    SCRATCH,
    main,
    measure_cost,
    measure_seconds,
    print_header,
    print_row,
    run_process,
)
from PIL import Image
from scipy import linalg
from scipy.spatial.distance import cdist

import cmae_reid
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.images import find_images, read_image
from cmae_reid.datasets.public import load_viper
from cmae_reid.features.extractor import Extractor
from cmae_reid.parallel import map_batches
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.index import index


def print_ratio(job: str, peer: str, seconds: float, peer_seconds: float, note: str = "") -> None:
    print_row(job, f"{seconds:.3g} s", peer, f"{peer_seconds:.3g} s", f"{peer_seconds / seconds:.1f}×", note)


def extract_features(extractor: Extractor, images: list, load=lambda image: image) -> np.ndarray:
    return np.concatenate(list(map_batches(lambda batch: extractor([load(item) for item in batch]), images, "")))


def extract_in_batches(extractor, images: list, batch: int) -> np.ndarray:
    return torch.cat([extractor(images[start : start + batch]) for start in range(0, len(images), batch)]).numpy()


@cache
def time_peer(name: str):
    """torchreid's extractor at its fastest batch size. osnet_x1_0 has random weights, which cost the same."""
    weights = OSNET
    if name != "osnet_x0_25":
        torch.save(torchreid.models.build_model(name, 1, pretrained=False).state_dict(), weights := SCRATCH / name)
    stdout, sys.stdout = sys.stdout, sys.stderr
    extractor = torchreid.utils.FeatureExtractor(name, str(weights), device="cpu", verbose=False)
    sys.stdout = stdout
    images = [read_image(path) for path in list_pku_files()[:64]]
    batch = min(
        (4, 8, 16, 32), key=lambda batch: measure_seconds(partial(extract_in_batches, extractor, images, batch), 1)
    )
    return partial(extract_in_batches, extractor, batch=batch), weights


def list_pku_files() -> list:
    return find_images(ROOT / "pku_reid" / "images")


@cache
def load_viper_images() -> list[np.ndarray]:
    trial = load_viper(ROOT, [8]).get_trial(0)
    gallery = [sample.read() for sample in (*trial.train_gallery, *trial.gallery)]
    probes = [sample.read() for sample in (*trial.train_probes, *trial.probes)]
    return [*gallery, *map(Degradation(8).shrink, gallery), *probes]


@cache
def osnet_on_viper() -> float:
    extract, images = time_peer("osnet_x1_0")[0], load_viper_images()
    return measure_seconds(lambda: extract(images), 1)


def descriptor() -> None:
    extractor, (extract, _) = Extractor(), time_peer("osnet_x1_0")
    for files in (list_pku_files()[:24], list_pku_files()):
        seconds = measure_seconds(partial(extract_features, extractor, files, read_image))
        peer_seconds = measure_seconds(partial(extract, list(map(str, files))), 1)
        print_ratio(
            f"Default descriptor, {len(files):,} PKU-Reid files",
            "`osnet_x1_0`",
            seconds,
            peer_seconds,
            f"{len(files) / seconds:.0f} images/s",
        )


def deep() -> None:
    files = list_pku_files()[::4]
    for name in ("osnet_x0_25", "osnet_x1_0"):
        extract, weights = time_peer(name)
        extractor = Extractor([{"name": "torchreid", "model": name, "checkpoint": str(weights)}])
        jobs = partial(extract_features, extractor, files, read_image), partial(extract, list(map(str, files)))
        ranking, peer_ranking = (cdist(rows, rows).argsort(axis=1)[:, :10] for rows in (job() for job in jobs))
        note = f"{np.mean(ranking == peer_ranking):.1%} of the top 10 alike"
        print_ratio(
            f"`{name}`, {len(files)} files", "`FeatureExtractor`", *(measure_seconds(job, 2) for job in jobs), note
        )


def run() -> None:
    seconds = measure_seconds(
        lambda: run_process(*COMMAND, "run", "viper_x8", "--root", ROOT, "--out", SCRATCH / "run"), 1
    )
    print_ratio("`run viper_x8`, whole process, cold cache", "`osnet_x1_0`, extraction only", seconds, osnet_on_viper())


def paper() -> None:
    command = *COMMAND, "run", "paper/viper_x8", "--root", ROOT, "--out", SCRATCH / "paper", "protocol.trials=1"
    peaks = []
    seconds = measure_seconds(lambda: peaks.append(run_process(*command)), 1)
    trial = json.loads((SCRATCH / "paper" / "results.json").read_text())["seconds_per_trial"]["cmae"]
    note = f"peak {peaks[0]:.1f} GB; training and testing our model take {trial:.0f} s"
    print_ratio(
        "`run paper/viper_x8`, one trial, cold cache", "`osnet_x1_0`, extraction only", seconds, osnet_on_viper(), note
    )


def fit_xqda_by_qr(gallery: np.ndarray, probe: np.ndarray) -> np.ndarray:
    """The authors' route, here in single precision, which is faster than theirs."""
    basis, coordinates = linalg.qr(np.vstack([gallery, probe]).T, mode="economic", check_finite=False, overwrite_a=True)
    a, b = np.split(coordinates.T.astype(float), 2)
    n, same, sums = len(a), (a - b).T @ (a - b), np.outer(a.sum(axis=0), b.sum(axis=0))
    other = (n * (a.T @ a + b.T @ b) - sums - sums.T - same) / (n * n - n)
    ratios, columns = linalg.eigh(other, same / n + 1e-3 * np.eye(2 * n))
    return basis @ (columns[:, ratios > 1] * np.sqrt(1 - 1 / ratios[ratios > 1])).astype(np.float32)


def solver() -> None:
    extractor, ids = Extractor(), range(316)
    gallery, bridge, probe = extract_features(extractor, load_viper_images()).reshape(3, 632, -1)[:, :316]
    model = cmae_reid.CMAE(
        track=0,
        whiten=0,
        alpha=0.01,
        noise=5e-4,
        tie=5,
        keep=0,
        match=1,
        blend=0.3,
        unit_length=True,
        hubness=0,
        blocks=extractor.blocks,
    )
    seconds = measure_seconds(lambda: model.fit(gallery, bridge, probe, ids, ids), 5)
    print_ratio(
        "Spectral fit, 316 people × 36,152",
        "XQDA by QR",
        seconds,
        measure_seconds(lambda: fit_xqda_by_qr(gallery, probe), 5),
    )


def evaluate() -> None:
    rng = np.random.default_rng(0)
    for sizes in ((316, 316), (3368, 15_913)):
        appearances = rng.standard_normal((min(750, sizes[0]), 512), np.float32)
        pids = [rng.permutation(size) % len(appearances) for size in sizes]
        probes, gallery = (appearances[ids] + 2.5 * rng.standard_normal((len(ids), 512), np.float32) for ids in pids)
        labels = *pids, *(rng.integers(6, size=size) for size in sizes)
        job = partial(cmae_reid.evaluate, probes, gallery, *labels)
        cmae_reid.evaluate(probes[:2], gallery[:2], [0, 1], [0, 1])
        extra, seconds, scores, peer_scores = measure_cost(job)[1], measure_seconds(job, 5), job(), []

        def run_stock(probes=probes, gallery=gallery, labels=labels, peer_scores=peer_scores) -> None:
            distances = torchreid.metrics.compute_distance_matrix(torch.from_numpy(probes), torch.from_numpy(gallery))
            peer_scores[:] = torchreid.metrics.evaluate_rank(distances.numpy(), *labels)

        peer_seconds = measure_seconds(run_stock, 1)
        difference = max(abs(scores.cmc[:50] - peer_scores[0]).max(), abs(scores.mean_ap - peer_scores[1]))
        note = f"{extra:.0f} MB extra; CMC and mAP within {difference:.0e}"
        print_ratio(f"`evaluate`, {sizes[0]:,} × {sizes[1]:,} × 512", "torchreid 0.2.5", seconds, peer_seconds, note)


def commands() -> None:
    directory = ROOT / "viper" / "VIPeR"
    for domain, camera in (("gallery", "cam_a"), ("probes", "cam_b")):
        for path in find_images(directory / camera):
            (target := SCRATCH / domain / path.name[:3] / "0.png").parent.mkdir(parents=True)
            Image.open(path).reduce(4 if domain == "probes" else 1).save(target)
    model, gallery = SCRATCH / "model", SCRATCH / "index"
    fit(SCRATCH / "gallery", SCRATCH / "probes").matcher.save(model)
    index(model, SCRATCH / "gallery", gallery)
    entries = cmae_reid.Gallery.load(gallery)
    count = 100_000 - len(entries)
    entries.add(
        np.random.default_rng(0).normal(size=(count, entries.dim)), [f"{SCRATCH}/{n}.jpg" for n in range(count)]
    )
    entries.save(gallery)
    peer_seconds = measure_seconds(lambda: run_process(sys.executable, "-W", "ignore", "-c", "import torchreid"))
    seconds = measure_seconds(lambda: run_process(*COMMAND, "search", gallery, target))
    print_ratio(
        "`search`, one image, 100,000 entries",
        "`import torchreid`",
        seconds,
        peer_seconds,
        f"the model has {model.stat().st_size / 1e6:.0f} MB",
    )
    print_ratio(
        "`--help`", "`import torchreid`", measure_seconds(lambda: run_process(*COMMAND, "--help")), peer_seconds
    )


if __name__ == "__main__":
    print_header("Job", "Ours", "Peer", "Theirs", "Ratio", "Notes")
    main(evaluate, descriptor, deep, solver, commands, run, paper)
