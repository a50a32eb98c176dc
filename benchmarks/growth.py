"""The commands and the torchreid engine at VIPeR's size and ten times it: python benchmarks/growth.py [PART...]

The larger set is VIPeR in ten disguises, with its colours swapped or inverted, each taken for new people.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import permutations, product

import numpy as np
from common import COMMAND, OSNET, ROOT, SCRATCH, main, measure_seconds, print_header, print_row, run_process
from PIL import Image

from cmae_reid.data.images import read_image
from cmae_reid.datasets.public import list_viper_files

DISGUISES = list(product((0, 255), permutations(range(3))))
SIZES = 1, 10
# What a fit cannot avoid: the descriptors of the gallery, its bridge and the probes, in a process of its own.
DESCRIBE = """
import sys
from cmae_reid.data.degrade import degrade_sample
from cmae_reid.data.sources import read_source
from cmae_reid.features.extractor import Extractor
from cmae_reid.parallel import map_batches
gallery, probes = (read_source(directory).samples for directory in sys.argv[1:])
samples, extractor = [*gallery, *(degrade_sample(sample, 4) for sample in gallery), *probes], Extractor()
sum(map(len, map_batches(lambda batch: extractor([sample.read() for sample in batch]), samples, "")))
"""


def write_people(times: int) -> Iterator[list[tuple[str, int, int]]]:
    """Sharp images into gallery/ and quarter-size ones into probes/, and each domain as torchreid lists it."""
    for camera, (domain, paths) in enumerate(zip(("gallery", "probes"), list_viper_files(ROOT), strict=True)):
        shots = []
        for person, ((mask, order), path) in enumerate(product(DISGUISES[:times], paths)):
            (target := SCRATCH / str(times) / domain / str(person) / "0.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(read_image(path)[..., order] ^ np.uint8(mask)).reduce(4 if camera else 1).save(target)
            shots.append((str(target), person, camera))
        yield shots


def time_command(*arguments: object) -> str:
    peaks = []
    return f"{measure_seconds(lambda: peaks.append(run_process(*COMMAND, *arguments)), 1):.1f} s, {peaks[0]:.1f} GB"


def commands() -> None:
    print_header(
        "Images a side", "Describing them", "`fit`", "`index`", "`index`, nothing new", "`search`, every probe"
    )
    for times in SIZES:
        count, _ = map(len, write_people(times))
        gallery, probes, model, index = (
            SCRATCH / str(times) / name for name in ("gallery", "probes", "model", "index")
        )
        describing = measure_seconds(partial(run_process, sys.executable, "-c", DESCRIBE, gallery, probes), 1)
        fit = time_command("fit", "--gallery", gallery, "--probes", probes, "--out", model)
        indexing = [time_command("index", model, gallery, "--out", index) for _ in range(2)]
        print_row(f"{count:,}", f"{describing:.1f} s", fit, *indexing, time_command("search", index, probes, "--json"))


def build_stock_engine(times: int):
    import torchreid  # Not at the top: a command's peak memory would count this process's.

    from cmae_reid_torchreid import load_weights

    gallery, probes = write_people(times)
    half = len(gallery) // 2

    class People(torchreid.data.ImageDataset):
        def __init__(self, **options: object) -> None:
            super().__init__(gallery[:half] + probes[:half], probes[half:], gallery[half:], **options)

    torchreid.data.register_image_dataset(f"people{times}", People)
    data = torchreid.data.ImageDataManager(str(SCRATCH), f"people{times}", height=128, width=64, workers=0)
    load_weights(model := torchreid.models.build_model("osnet_x0_25", half, pretrained=False), OSNET)
    return torchreid.engine.ImageSoftmaxEngine(data, model, torchreid.optim.build_optimizer(model))


def engine() -> None:
    from cmae_reid_torchreid import CMAEStage

    print_header("Testing `osnet_x0_25`, people", "torchreid's engine", "With the stage off", "With the stage on")
    for times in SIZES:
        with redirect_stdout(io.StringIO()):
            stock = build_stock_engine(times)
            engines = stock, CMAEStage(enabled=False).attach(stock), CMAEStage(scale=4).attach(stock)
            peer_seconds, *own_times = (
                measure_seconds(partial(timed_engine.run, str(SCRATCH), test_only=True), 1) for timed_engine in engines
            )
        print_row(
            f"{316 * times:,}",
            f"{peer_seconds:.1f} s",
            *(f"{seconds:.1f} s, {peer_seconds / seconds:.1f}×" for seconds in own_times),
        )


if __name__ == "__main__":
    main(commands, engine)
