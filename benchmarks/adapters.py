"""Stacked adapters against their rivals: python benchmarks/adapters.py [PART...]

Set CMAE_REID_MARKET to a torchreid data root that holds Market-1501. Its test people with even numbers are used, with
no distractors: the adapters were developed on the odd ones. Times are processor times, on one thread.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import timm
import torch
import torchreid
from common import ROOT, SCRATCH, SEEDS, SHARED, main, print_header, print_row
from PIL import Image
from scipy.spatial.distance import cdist
from torch import nn
from torch.nn import functional

from cmae_reid import CMAE
from cmae_reid.adapters import adapt
from cmae_reid.arrays import l2_normalise
from cmae_reid.backbones import Backbone, load_backbone
from cmae_reid.backbones.network import Preprocessing
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.samples import Sample, Source
from cmae_reid.datasets.public import load_caviar, load_market1501, load_viper
from cmae_reid.export import export
from cmae_reid.features.extractor import Extractor
from cmae_reid.metrics import evaluate
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.run import run
from cmae_reid_torchreid.checkpoints import build_model, load_weights

WEIGHTS = SHARED / "models" / "osnet_x0_25_market1501.pth"
OMZ = SHARED / "models" / "person-reidentification-retail-0277.xml"
TRAINING_IMAGES, ADAPTER_IMAGES = 3000, 450
PARITY = int(os.environ.get("CMAE_REID_PARITY", 0))  # 1 gives the people to develop on.
Images = Sequence[np.ndarray]


class Part:
    """Some of Market's images, decoded."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.images = [sample.read() for sample in samples]
        self.pids = np.array([int(sample.pid or 0) for sample in samples])
        self.camids = np.array([sample.camid for sample in samples])
        self.sharp = extract_features(load_osnet(), self.images)


@cache
def load_osnet() -> Backbone:
    return load_backbone(WEIGHTS)


@cache
def load_market() -> tuple[Part, Part, Part]:
    """Training images, queries and gallery."""
    root = os.environ.get("CMAE_REID_MARKET") or sys.exit("Set CMAE_REID_MARKET to the directory above market1501/.")
    trial = load_market1501(Path(root), [1]).get_trial(0)
    picked = np.random.default_rng(SEEDS[0]).permutation(len(trial.train_gallery))[:TRAINING_IMAGES]
    tested = ([s for s in domain if s.pid and int(s.pid) % 2 == PARITY] for domain in (trial.probes, trial.gallery))
    train, query, gallery = map(Part, ([trial.train_gallery[index] for index in picked], *tested))
    print(f"\nMarket-1501: {len(query.images):,} queries and {len(gallery.images):,} gallery images.")
    return train, query, gallery


def extract_features(backbone: Backbone, images: Images) -> np.ndarray:
    return np.concatenate([backbone(images[start : start + 24]) for start in range(0, len(images), 24)])


def downscale_images(images: Images, scale: float, jpeg: int | None = None) -> list[np.ndarray]:
    return [Degradation(scale, jpeg=jpeg).shrink(image) for image in images]


def fit_adapted_backbone(backbone: Backbone, sharp: Images, scale: float) -> Backbone:
    return adapt(backbone, sharp, [sharp[0].size / 3 / scale**2], lambda image, _: Degradation(scale).shrink(image))


def compute_rank1(probes: np.ndarray, entries: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
    """Of the codes of Market's queries and gallery."""
    _, query, gallery = load_market()
    scores = evaluate(probes[rows], entries, query.pids[rows], gallery.pids, query.camids[rows], gallery.camids)
    return 100 * scores.rank(1)


def score_by_cosine(probes: np.ndarray) -> float:
    return compute_rank1(l2_normalise(probes), l2_normalise(load_market()[2].sharp))


def time_call(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def save_images(name: str, images: Images, suffix: str = ".png", **options: int) -> Path:
    """A flat directory with no labels, as a user would give to `fit`."""
    (directory := SCRATCH / name).mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{number:05}{suffix}", **options)
    return directory


def fit_residual_mlp(small: np.ndarray, sharp: np.ndarray, probes: np.ndarray, rate: float) -> Iterator[np.ndarray]:
    """The probes after each epoch. After VPFA (arXiv 2510.00936): a gated MLP pans a small image's embedding."""
    torch.manual_seed(0)
    width, hidden = small.shape[1], 1024
    layers = [(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU()) for inputs in (width, hidden, hidden)]
    residual = nn.Sequential(*(part for layer in layers for part in layer), last := nn.Linear(hidden, width), nn.Tanh())
    nn.init.normal_(last.weight, std=1e-3)
    inputs, targets, queries = (torch.tensor(l2_normalise(rows) * width**0.5 / 2) for rows in (small, sharp, probes))
    optimiser = torch.optim.Adam(residual.parameters(), rate, weight_decay=1e-5)
    for _ in range(24):
        for batch in torch.randperm(len(inputs)).split(64):
            optimiser.zero_grad()
            functional.mse_loss(inputs[batch] + residual(inputs[batch]), targets[batch]).backward()
            optimiser.step()
        yield (queries + residual(queries)).detach().numpy()


def jpeg() -> None:
    """The MLP learns from true pairs of sharp and compressed images, and its best epoch is picked on the queries."""
    train, query, gallery = load_market()
    domains = (
        save_images("sharp", train.images),
        save_images("far", downscale_images(train.images[:500], 4), ".jpg", quality=75),
    )
    files = sorted(save_images("queries", downscale_images(query.images, 4), ".jpg", quality=75).iterdir())
    plain = extract_features(load_osnet(), [np.asarray(Image.open(file)) for file in files])
    small = extract_features(load_osnet(), downscale_images(train.images, 4, jpeg=75))
    plain_rank1 = score_by_cosine(plain)
    mlp = max(
        score_by_cosine(rows) for rate in (2e-4, 1e-3) for rows in fit_residual_mlp(small, train.sharp, plain, rate)
    )
    matcher = fit(*domains, backbone=WEIGHTS, portable=True).matcher
    fitted_rank1 = compute_rank1(matcher.encode_probe(files), matcher.encode_gallery(gallery.images))
    print_header("Scale 4, JPEG 75", "Sharp queries", "The backbone", "Residual MLP", "`fit`", "Ratio of the gains")
    print_row(
        "Rank-1",
        score_by_cosine(query.sharp),
        plain_rank1,
        mlp,
        fitted_rank1,
        f"{(fitted_rank1 - plain_rank1) / (mlp - plain_rank1):.2f}×",
    )


def mixed() -> None:
    """Half of the gallery's people are shrunk by 8, in training too."""
    train, query, gallery = load_market()

    def is_tiny(part: Part) -> np.ndarray:
        return part.pids // 2 % 2 == 1

    def downscale_tiny_half(part: Part) -> list[np.ndarray]:
        pairs = zip(part.images, is_tiny(part), strict=True)
        return [Degradation(8).shrink(image) if tiny else image for image, tiny in pairs]

    far = save_images("both", [*train.images[:250], *downscale_images(train.images[250:500], 8)])
    matcher = fit(save_images("halved", downscale_tiny_half(train)), far, backbone=WEIGHTS, portable=True).matcher
    plain = gallery.sharp.copy()
    plain[is_tiny(gallery)] = extract_features(
        load_osnet(), [image for image in downscale_tiny_half(gallery) if image.shape[0] < 128]
    )
    entries = matcher.encode_gallery(downscale_tiny_half(gallery))
    print_header("Rank-1, backbone → `fit`", "Enrolled sharp", "Enrolled tiny")
    for name, images in ("Sharp probes", query.images), ("Tiny probes", downscale_images(query.images, 8)):
        before, after = l2_normalise(extract_features(load_osnet(), images)), matcher.encode_probe(images)
        cells = (
            (compute_rank1(before, l2_normalise(plain), rows), compute_rank1(after, entries, rows))
            for rows in (~is_tiny(query), is_tiny(query))
        )
        print_row(name, *(f"{plain_rank1:.1f} → {fitted_rank1:.1f}" for plain_rank1, fitted_rank1 in cells))


def fine_tune_network(size: tuple[int, int], rate: float, budget: float) -> float:
    """Rank-1 after so many seconds of teaching a copy to give, for a small image, its sharp image's embedding."""
    train, query, _ = load_market()
    torch.manual_seed(0)
    student = build_model("osnet_x0_25")
    load_weights(student, WEIGHTS)
    student = student.to(memory_format=torch.channels_last)
    student.classifier = nn.Identity()  # So that it gives the embedding while training too.
    steps = Preprocessing(size)
    factor, offset = map(torch.tensor, steps.compute_affine())
    inputs, queries = (
        torch.tensor(steps.resize_images(downscale_images(p.images, 8))).permute(0, 3, 1, 2) for p in (train, query)
    )
    targets, optimiser, spent = torch.tensor(train.sharp), torch.optim.Adam(student.parameters(), rate), 0.0

    def run_step() -> None:
        batch = torch.randint(len(inputs), (16,))
        optimiser.param_groups[0]["lr"] = rate * (1 - spent / budget)
        optimiser.zero_grad()
        (-functional.cosine_similarity(student(inputs[batch] * factor + offset), targets[batch]).mean()).backward()
        optimiser.step()

    while spent < budget:
        spent += time_call(run_step)
    student.eval().requires_grad_(False)
    return score_by_cosine(torch.cat([student(batch * factor + offset) for batch in queries.split(16)]).numpy())


def finetuning() -> None:
    """The copy is not charged for the teacher's embeddings, nor for decoding and resizing. The adapters are."""
    train, query, _ = load_market()
    fitted: list[Backbone] = []
    seconds = time_call(lambda: fitted.append(fit_adapted_backbone(load_osnet(), train.images[:ADAPTER_IMAGES], 8)))
    print_header("Scale 8, before any encoder", "Seconds", "Rank-1")
    print_row("Adapters", seconds, score_by_cosine(extract_features(fitted[0], downscale_images(query.images, 8))))
    for rate in (3e-3, 1e-3, 4e-4):  # Half the size gives it four times the steps.
        print_row(f"Fine-tuning at 128 × 64, rate {rate}", 4 * seconds, fine_tune_network((128, 64), rate, 4 * seconds))


def speed() -> None:
    """From decoded images. Rounds alternate, and torchreid gets the best of three batch sizes."""
    sharp = [sample.read() for sample in load_viper(ROOT, [1]).get_trial(0).gallery[:48]]
    tiny = downscale_images(sharp, 8)
    print_header("Images a second, one core", "`FeatureExtractor`", "Ours, sharp", "Ours, adapted")
    for name in ("osnet_x0_25", "osnet_x1_0"):
        torch.save(build_model(name).state_dict(), weights := SCRATCH / name)
        peer = torchreid.utils.FeatureExtractor(name, str(weights), device="cpu", verbose=False)
        backbone = fit_adapted_backbone(load_backbone(WEIGHTS if name == "osnet_x0_25" else weights), sharp, 8)
        assert backbone.sets

        def run_peer(batch: int, extract: Callable[[Images], object] = peer) -> None:
            for start in range(0, 24, batch):
                extract(tiny[start : start + batch])

        jobs = [
            partial(backbone, sharp[:24]),
            partial(backbone, tiny[:24]),
            *(partial(run_peer, batch) for batch in (2, 8, 24)),
        ]
        rates = 24 / np.min([[time_call(job) for job in jobs] for _ in range(3)], axis=0)
        best = rates[2:].max()
        print_row(f"`{name}`", f"{best:.0f}", *(f"{rate:.0f} ({rate / best:.1f}×)" for rate in rates[:2]))


def omz() -> None:
    print_header("`omz-0277` alone, no labels, rank-1", "Trials", "The backbone", "Ours")
    trials = int(os.environ.get("CMAE_REID_TRIALS", 10))
    settings = f"features.backbone={OMZ}", "features.portable=true", "protocol.labels=none", "baselines=[none]"
    for config in ("viper_x8", "viper_mlr", "caviar"):
        chosen = f"protocol.seed={SEEDS[0]}", f"protocol.trials={trials}"
        methods = run(config, ROOT, SCRATCH / config, [*settings, *chosen])["methods"]
        print_row(f"`{config}`", trials, *(methods[name]["rank1"]["mean"] for name in ("none", "cmae")))


def architectures() -> None:
    """These never saw a re-identification set, so the task is to find a small image's own sharp original."""
    train, query, _ = load_market()
    sharp, own = query.images[:300], np.arange(300)
    print_header("Scale 8: the original ranks first of 300", "Cuts", "Plain", "Adapted", "Seconds to fit")
    for name, size in ("resnet50.a1_in1k", (192, 96)), ("vit_small_patch14_dinov2.lvd142m", (168, 70)):
        sized = {"img_size": size} if name.startswith("vit") else {}
        plain = Backbone.from_module(timm.create_model(name, pretrained=True, num_classes=0, **sized), size)
        start = time.process_time()
        adapted, seconds = fit_adapted_backbone(plain, train.images[:300], 8), time.process_time() - start
        target = l2_normalise(extract_features(plain, sharp))
        found = (
            evaluate(l2_normalise(extract_features(backbone, downscale_images(sharp, 8))), target, own, own).rank(1)
            for backbone in (plain, adapted)
        )
        print_row(f"`{name}`", len(plain.network.insertion_points), *(100 * share for share in found), seconds)


def exported() -> None:
    """On CAVIAR's first trial, with every near image of the test people enrolled."""
    import onnxruntime

    from cmae_reid.backbones.openvino_backend import CORE

    def run_in_runtime(path: Path, images: Images) -> np.ndarray:
        if path.suffix == ".onnx":
            session = onnxruntime.InferenceSession(path)
            return np.concatenate([session.run(["code"], {"image": image[None]})[0] for image in images])
        compiled = CORE.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return np.concatenate([compiled(image[None])["code"] for image in images])

    trial = load_caviar(ROOT, SEEDS[0]).get_trial(0)
    far, near = ([sample.read() for sample in domain] for domain in (trial.probes, trial.gallery))
    same = np.equal.outer(*([sample.pid for sample in domain] for domain in (trial.probes, trial.gallery)))
    print_header("Exported", "Sets of adapters", "Least cosine to `Matcher`", "Rank-1: `Matcher`", "Rank-1: graphs")
    for name, source, suffix in ("`osnet_x0_25`, ONNX Runtime", WEIGHTS, "onnx"), ("`omz-0277`, OpenVINO", OMZ, "xml"):
        domains = Source(trial.train_gallery), Source(trial.train_probes)
        matcher = fit_matchers(
            *domains, Extractor([], backbone=load_backbone(source)), [CMAE()], FitOptions(calibrate=False)
        )[0].matcher
        export(matcher, SCRATCH)
        matcher_codes = matcher.encode_probe(far), matcher.encode_gallery(near)
        graph_codes = (
            run_in_runtime(SCRATCH / f"probe.{suffix}", far),
            run_in_runtime(SCRATCH / f"gallery.{suffix}", near),
        )
        cosine = np.vecdot(l2_normalise(np.vstack(matcher_codes)), l2_normalise(np.vstack(graph_codes))).min()
        hits = (
            same[np.arange(len(far)), cdist(*codes).argmin(axis=1)].mean() for codes in (matcher_codes, graph_codes)
        )
        print_row(name, len(matcher.extractor.backbone.sets), f"{cosine:.5f}", *(100 * share for share in hits))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(jpeg, mixed, finetuning, speed, omz, architectures, exported)
