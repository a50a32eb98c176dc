"""`fit --site --epochs`: python benchmarks/training.py [PART...]

The parts on Market-1501 need CMAE_REID_MARKET. No fit is given an identity. `market` keeps its model in the cache
directory, and `speed`, `linking`, `stock_test` and `consumers` read it. EPOCHS in the environment changes the
number of epochs.
"""

import logging
import os
import resource
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torchreid
from common import COMMAND, OSNET, SCRATCH, SEEDS, main, measure_seconds, print_header, print_row
from linking import SCORE_TITLES, draw_rows, link_codes, link_market, summarise_outcomes
from market_site import hide_people, load_market_site, write_manifest
from site_features import get_extractor, load_market_features, load_small_sites
from site_fit import score_matcher, split_people
from torchvision.transforms.functional import normalize

from cmae_reid import Matcher, TrackLinker
from cmae_reid.arrays import l2_normalise
from cmae_reid.backbones.network import IMAGENET_MEAN, IMAGENET_STD
from cmae_reid.data.samples import Sample, Source
from cmae_reid.export import export
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site import fit as site_fit
from cmae_reid.paths import get_cache_directory
from cmae_reid_torchreid.checkpoints import read_checkpoint

EPOCHS = int(os.environ.get("EPOCHS", 8))
MODEL_PATH = get_cache_directory() / "benchmarks" / f"Market-1501, {EPOCHS} epochs.cmae"
TIMED_IMAGE_COUNT, TIMED_ROUND_COUNT = 1024, 3
STOCK_TEST_SCRIPT = """
import sys, torchreid
root, checkpoint, height, width, directory = sys.argv[1:]
options = {"height": int(height), "width": int(width), "workers": 0, "batch_size_test": 32}
data = torchreid.data.ImageDataManager(root, "market1501", **options)
model = torchreid.models.build_model("osnet_x0_25", data.num_train_pids, pretrained=False)
torchreid.utils.load_pretrained_weights(model, checkpoint)
torchreid.engine.ImageSoftmaxEngine(data, model, None).run(save_dir=directory, test_only=True)
assert not any(name.startswith("cmae_reid") for name in sys.modules)
"""


def run_market_fit(samples: Sequence[Sample], path: Path) -> None:
    manifest = write_manifest(SCRATCH / "site.csv", hide_people(samples))
    options = "--site", manifest, "--backbone", OSNET, "--epochs", EPOCHS, "--seed", SEEDS[0], "--out", path
    start_time = time.perf_counter()
    subprocess.run([*COMMAND, "fit", *map(str, options)], check=True)
    wall_seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    scores = score_matcher(Matcher.load(path), load_market_site()["query"], load_market_site()["gallery"])
    print_header("Epochs", "Rank-1", "mAP", "Wall, s", "Processor, s", "Peak GB", "Load")
    print_row(EPOCHS, *scores, wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, os.getloadavg()[2])


def market() -> None:
    run_market_fit(load_market_site()["train"], MODEL_PATH)


def without_times() -> None:
    run_market_fit([replace(sample, time=None) for sample in load_market_site()["train"]], SCRATCH / "site.cmae")


def export_market_model(pixels: str = "imagenet") -> tuple[Matcher, Path]:
    matcher = Matcher.load(MODEL_PATH, "cpu")
    export(matcher, directory := SCRATCH / pixels, "1", checkpoint=pixels == "imagenet", pixels=pixels)
    return matcher, directory


def save_original_checkpoint() -> Path:
    """Stock torchreid cannot read the original file's legacy format."""
    torch.save(read_checkpoint(OSNET)[1], path := SCRATCH / "osnet.pth")
    return path


def speed() -> None:
    """Images a second of wall time, from files. Processor time would include torch's idle, spinning threads."""
    matcher, samples = Matcher.load(MODEL_PATH, "cpu"), load_market_site()["query"][:TIMED_IMAGE_COUNT]
    peer = torchreid.utils.FeatureExtractor("osnet_x0_25", str(save_original_checkpoint()), device="cpu", verbose=False)

    def run_peer(batch_size: int) -> None:
        for batch in batched([sample.key for sample in samples], batch_size, strict=False):
            peer(list(batch))

    jobs = [partial(matcher.encode_probe, samples), *(partial(run_peer, size) for size in (8, 16, 32))]
    # The jobs alternate, so that a change in the machine's load affects them alike.
    seconds = [[measure_seconds(job, 1) for job in jobs] for _ in range(TIMED_ROUND_COUNT)]
    own, *others = len(samples) / np.min(seconds, axis=0)
    print_header("Images a second", "`Matcher`", "`FeatureExtractor`, at its best batch size", "Ratio")
    print_row("", own, max(others), own / max(others))


def linking() -> None:
    """`link --model` on the 750 test people, of whom a fifth repeat: the draws of `linking.py market`."""
    matcher, samples = Matcher.load(MODEL_PATH), [s for s in load_market_features("test").samples if s.pid]
    draws = list(draw_rows(samples, 750, 0.2))
    used_rows, codes = np.unique(np.concatenate(draws)), np.zeros((len(samples), matcher.dim), np.float32)
    codes[used_rows] = matcher.encode_images([samples[row] for row in used_rows])
    print_header("Model", "Times", *SCORE_TITLES)
    for min_probability, use_times in product((0.5, 0.8), (True, False)):
        linker = TrackLinker(min_probability, use_times, matcher.transit_times)
        outcomes = [link_codes(codes[rows], [samples[row] for row in rows], linker) for rows in draws]
        print_row(f"Trained, `--min-probability` {min_probability}", use_times, *summarise_outcomes(outcomes))
    for use_times in (True, False):
        print_row("Closed form", use_times, *summarise_outcomes(link_market(750, 0.2, use_times=use_times)))


def run_stock_test(checkpoint: Path, size: Sequence[int]) -> None:
    """Run torchreid's own test, in a process that imports nothing of ours."""
    (root := SCRATCH / "root").mkdir(exist_ok=True)
    if not (link := root / "market1501" / "Market-1501-v15.09.15").exists():
        link.parent.mkdir()
        link.symlink_to(Path(load_market_site()["query"][0].key).parents[1])
    subprocess.run([COMMAND[0], "-c", STOCK_TEST_SCRIPT, *map(str, (root, checkpoint, *size, SCRATCH))], check=True)


def stock_test() -> None:
    matcher, directory = export_market_model()
    run_stock_test(directory / "backbone.pth", matcher.extractor.backbone.size)


def stock_test_original() -> None:
    run_stock_test(save_original_checkpoint(), (256, 128))


def consumers() -> None:
    """The camera graph in other tools, on sharp crops. Install boxmot[onnx] and ultralytics first."""
    import onnxruntime
    from boxmot.reid.core import ReID
    from ultralytics.nn.autobackend import AutoBackend

    matcher, directory = export_market_model()
    images = np.array([sample.read() for sample in load_market_site()["query"][:100]])
    expected, (count, height, width, _) = matcher.encode_images(list(images), camid="1"), images.shape
    unit_pixels = torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255
    frame, boxes = np.hstack(images)[..., ::-1].copy(), [[i * width, 0, (i + 1) * width, height] for i in range(count)]
    path, unit_path = directory / "camera_1.onnx", export_market_model("unit")[1] / "camera_1.onnx"
    inputs = {"images": normalize(unit_pixels, IMAGENET_MEAN, IMAGENET_STD).numpy()}
    codes = {
        "ONNX Runtime": onnxruntime.InferenceSession(path).run(None, inputs)[0],
        "BoxMOT": ReID(path, device="cpu").model.get_features(np.array(boxes, float), frame),
        "Ultralytics": np.asarray(AutoBackend(str(unit_path), torch.device("cpu"))(unit_pixels)),
    }
    print_header("Consumer", "Lowest cosine to `Matcher`")
    for name, actual in codes.items():
        print_row(name, f"{np.vecdot(l2_normalise(actual), expected).min():.5f}")


def compare_with_closed_form(
    name: str, backbone: str, train: Sequence[Sample], probes: Sequence[Sample], gallery: Sequence[Sample], seed: int
) -> None:
    """Print the scores of both models that a fit compares, and which of them it keeps."""
    models, fit_closed_form = [], site_fit._fit_closed_form

    def record_model(*arguments: object, **options: object) -> site_fit.SiteModel:
        models.append(fit_closed_form(*arguments, **options))
        return models[-1]

    with patch.object(site_fit, "_fit_closed_form", record_model):
        options = FitOptions(epochs=EPOCHS, seed=seed)
        kept = site_fit.fit_site(Source(hide_people(train)), get_extractor(backbone), options).matcher
    scores = [score_matcher(Matcher(model.fit.encoders, model.extractor), probes, gallery) for model in models]
    is_trained = kept.encoders is models[1].fit.encoders
    print_row(name, backbone, seed, *scores[0], *scores[1], "Trained" if is_trained else "Closed form")


def print_comparison_header() -> None:
    print_header("Site", "Backbone", "Seed", "Closed-form rank-1", "mAP", "Trained rank-1", "mAP", "Kept")


def never_worse_small() -> None:
    """Half of the people train."""
    print_comparison_header()
    for name in ("PKU-Reid", "CAVIAR"):
        train, test = split_people(load_small_sites()[name], SEEDS[0])
        domains = [[sample for sample in test if sample.camid == camid] for camid in "10"]
        compare_with_closed_form(name, "OSNet, MSMT17", train, *domains, SEEDS[0])


def never_worse_market() -> None:
    """On the test people whose numbers are multiples of 4, with no distractors."""
    splits, rng = load_market_site(), np.random.default_rng(SEEDS[0])
    test = [[s for s in splits[name] if s.pid and int(s.pid[1:]) % 4 == 0] for name in ("query", "gallery")]
    train = splits["train"]
    people = rng.permutation(sorted({sample.pid for sample in train})).tolist()
    home_cameras = {train[row].pid: train[row].camid for row in rng.permutation(len(train))}
    fifty, hundred, sparse, repeating = (set(part) for part in (people[:50], people[:100], people[:375], people[:75]))
    cases = {
        "50 people": ("OSNet, MSMT17", [s for s in train if s.pid in fifty]),
        "375 people, a fifth on several cameras": (
            "OSNet, MSMT17",
            [s for s in train if s.pid in repeating or (s.pid in sparse and s.camid == home_cameras[s.pid])],
        ),
        "100 people": ("OSNet, Market", [s for s in train if s.pid in hundred]),
    }
    print_comparison_header()
    for name, (backbone, samples) in cases.items():
        compare_with_closed_form(name, backbone, samples, *test, SEEDS[0])


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cmae_reid.model.site.fit").setLevel(logging.INFO)
    main(
        market,
        without_times,
        speed,
        linking,
        stock_test,
        stock_test_original,
        consumers,
        never_worse_small,
        never_worse_market,
    )
