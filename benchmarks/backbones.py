"""Other libraries' backbones, trackers and GPUs: python benchmarks/backbones.py [PART...]

`hub` downloads two models. `gpu` needs a CUDA device and CMAE_REID_MARKET.
"""

import io
import os
import shutil
import subprocess
import time
from contextlib import redirect_stdout
from functools import partial

import cv2
import numpy as np
import torch
import torchreid
from common import COMMAND, OSNET, ROOT, SCRATCH, main, measure_seconds, print_header, print_row, run_process
from market_site import hide_people, load_market_site
from PIL import Image

from cmae_reid import Matcher
from cmae_reid.backbones import load_backbone
from cmae_reid.data.images import find_images, read_image
from cmae_reid.data.samples import Source
from cmae_reid.datasets.public import list_viper_files
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.site.fit import fit_site
from cmae_reid.workflows.evaluate_people import evaluate_people
from cmae_reid.workflows.fit import fit
from cmae_reid_torchreid import CMAEStage, load_weights
from cmae_reid_torchreid.checkpoints import build_model, read_checkpoint

EMBEDDING_SCRIPT = """
import os, pathlib, sys
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import cv2, openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
queue = openvino.AsyncInferQueue(model)
for path in (path for name in sys.argv[2:] for path in pathlib.Path(name).iterdir()):
    queue.start_async(cv2.resize(cv2.imread(path), (128, 256)).transpose(2, 0, 1)[None].astype("float32"))
queue.wait_all()
"""


def write_domains(person_count: int) -> tuple:
    """Write VIPeR's first people as a gallery, and as probes that are shrunk by 4."""
    directories = SCRATCH / f"gallery{person_count}", SCRATCH / f"probes{person_count}"
    for directory, paths, scale in zip(directories, list_viper_files(ROOT), (1, 4), strict=True):
        directory.mkdir(exist_ok=True)
        for person, path in enumerate(paths[:person_count]):
            Image.open(path).reduce(scale).save(directory / f"{person}.png")
    return directories


def hub() -> None:
    gallery, probes = write_domains(20)
    print_header("Seconds, 20 images a side", "`fit`", "`index`", "`search`", "`export`")
    for number, name in enumerate(("timm:resnet50.a1_in1k", "hf://facebook/dinov2-small")):
        model, indexed, exported = (SCRATCH / f"{kind}{number}" for kind in ("model", "indexed", "exported"))
        commands = (
            ["fit", "--gallery", gallery, "--probes", probes, "--backbone", name, "--portable", "--out", model],
            ["index", model, gallery, "--out", indexed],
            ["search", indexed, probes],
            ["export", model, "--out", exported],
        )
        print_row(f"`{name}`", *(measure_seconds(partial(run_process, *COMMAND, *command), 1) for command in commands))


def boxes() -> None:
    """A 1080p frame with 30 people from 24 to 400 pixels tall. The peer gets the best of three batch sizes."""
    rng, frame, corners = np.random.default_rng(0), np.full((1080, 1920, 3), 90, np.uint8), []
    for number, (path, height) in enumerate(
        zip(list_viper_files(ROOT)[0][-30:], np.geomspace(24, 400, 30), strict=True)
    ):
        crop = cv2.resize(read_image(path), (int(height * 0.38), int(height)), interpolation=cv2.INTER_AREA)
        left, top = 125 * (number % 15) + int(rng.integers(8)), 500 * (number // 15)
        frame[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
        corners.append([left, top, left + crop.shape[1], top + crop.shape[0]])
    matcher = fit(*write_domains(60), backbone=OSNET, portable=True).matcher
    torch.save(read_checkpoint(OSNET)[1], weights := SCRATCH / "osnet.pth")
    with redirect_stdout(io.StringIO()):
        peer = torchreid.utils.FeatureExtractor("osnet_x0_25", str(weights), device="cpu", verbose=False)

    def run_peer(batch_size: int) -> None:
        crops = [frame[top:bottom, left:right] for left, top, right, bottom in corners]
        for start in range(0, len(crops), batch_size):
            peer(crops[start : start + batch_size])

    jobs = [partial(matcher.encode_boxes, frame, corners), *(partial(run_peer, size) for size in (30, 10, 5))]
    own, whole, *batched = (1000 * measure_seconds(job, 6) for job in jobs)
    print_header("Milliseconds a frame", "`encode_boxes`", "`FeatureExtractor`, one batch", "At its best batch size")
    print_row("", own, *(f"{value:.0f} ({value / own:.1f}×)" for value in (whole, min(whole, *batched))))


def measure_processor_seconds(*command: object) -> float:
    """Return the processor time of `command`, run on one thread with a cache in SCRATCH."""
    threads = dict.fromkeys(("PYTHON_CPU_COUNT", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    environment, start = os.environ | threads | {"CMAE_REID_CACHE": str(SCRATCH / "cache")}, os.times()
    subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, check=True)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def link_time() -> None:
    """`link --backbone` on CAVIAR's first 41 people: 710 crops of mixed sizes, in tracks of five."""
    truth = {}
    for path in find_images(ROOT / "caviar" / "CAVIARa")[:710]:
        pid, image_index = path.stem[:4], int(path.stem[4:]) - 1
        camid, track = image_index // 10, f"{pid}{image_index // 5}"
        (directory := SCRATCH / "site" / str(camid) / track).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
        truth[camid, track] = f"{camid},{track},{pid}\n"
    (SCRATCH / "truth.csv").write_text("camid,track,pid\n" + "".join(truth.values()))
    command = *COMMAND, "link", SCRATCH / "site", "--layout", "{camera}/{track}", "--backbone", OSNET
    print_header("`link --backbone`, 710 crops", "Processor seconds", "Precision", "Recall")
    for name in ("First run", "With the graph cached"):
        seconds = measure_processor_seconds(*command, "--out", SCRATCH / name)
        scores = evaluate_people(SCRATCH / name, SCRATCH / "truth.csv")
        print_row(name, seconds, 100 * scores.precision, 100 * scores.recall)


def fit_time() -> None:
    """`fit --backbone` on 600 crops, against a process that only embeds them in OpenVINO."""
    gallery, probes = write_domains(300)
    backbone = OSNET.with_name("person-reidentification-retail-0277.xml")
    embedding = measure_processor_seconds(COMMAND[0], "-c", EMBEDDING_SCRIPT, backbone, gallery, probes)
    command = "fit", "--gallery", gallery, "--probes", probes, "--backbone", backbone, "--out", SCRATCH / "omz.cmae"
    fitting = measure_processor_seconds(*COMMAND, *command)
    print_header("Processor seconds", "Embedding", "`fit`", "Ratio")
    print_row("`omz-0277`", embedding, fitting, f"{fitting / embedding:.1f}×")


def gpu() -> None:
    splits, start_time = load_market_site(), time.perf_counter()
    extractor = Extractor([], backbone=load_backbone(OSNET, device="cuda"))
    fit_site(Source(hide_people(splits["train"])), extractor).matcher.save(SCRATCH / "site.cmae")
    print(f"fit --site: {time.perf_counter() - start_time:.0f} s.")
    on_cpu, on_gpu = (Matcher.load(SCRATCH / "site.cmae", device) for device in ("cpu", "cuda"))
    sample = splits["query"][::20]
    cosines = np.vecdot(on_cpu.encode_images(sample), on_gpu.encode_images(sample))
    print(f"Lowest cosine to the CPU's codes: {cosines.min():.5f}.")

    model = build_model("osnet_x0_25", 751)
    load_weights(model, OSNET)
    model, root = model.cuda().eval(), splits["train"][0].key.partition("market1501")[0]
    print_header("Market-1501's gallery, from files", "Images a second")
    print_row("Ours", len(splits["gallery"]) / measure_seconds(partial(on_gpu.encode_gallery, splits["gallery"]), 2))

    @torch.no_grad()
    def run_test_loop(loader: torch.utils.data.DataLoader) -> None:
        for batch in loader:
            model(batch["img"].cuda()).cpu()

    for workers in (4, 8, 16):
        with redirect_stdout(io.StringIO()):
            data = torchreid.data.ImageDataManager(root, "market1501", workers=workers, batch_size_test=256)
        loader = data.test_loader["market1501"]["gallery"]
        print_row(
            f"torchreid, {workers} workers", len(loader.dataset) / measure_seconds(partial(run_test_loop, loader), 2)
        )
    engine = torchreid.engine.ImageSoftmaxEngine(data, model, torchreid.optim.build_optimizer(model))
    CMAEStage().attach(engine).run(str(SCRATCH / "log"), max_epoch=1)


if __name__ == "__main__":
    main(hub, boxes, link_time, fit_time, gpu)
