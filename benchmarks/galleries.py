"""Large galleries: python benchmarks/galleries.py [PART...]

Times inside a process are processor time, so run it with OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import faiss
import numpy as np
import scale
from common import COMMAND, SCRATCH, SEEDS, main, measure_seconds, print_header, print_row

from cmae_reid import CMAE, Gallery, Matcher
from cmae_reid.arrays import l2_normalise

MILLION, SMALL = 1_000_000, 20_000
PER_PERSON, CAMERAS, START = 10, 6, 1.7e9
CALIBRATING, MEASURING = 500, 1000
# A small process starts the command, because Linux counts a parent's peak memory as its child's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


def draw_slowly_decaying_codes(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Unit codes whose spread falls as i^−0.2. Few directions matter more than others, which is hard for an index."""
    codes = rng.standard_normal((count, dim), np.float32)
    codes *= np.arange(1, dim + 1) ** -0.2
    faiss.normalize_L2(codes)
    return codes


def draw_probes(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each at cosine 0.6 to its code."""
    noise = draw_slowly_decaying_codes(*codes.shape, rng)
    return 0.6 * codes + 0.8 * l2_normalise(noise - np.vecdot(noise, codes)[:, None] * codes)


@cache
def save_model(dim: int) -> Path:
    """One that takes features. The commands then do little besides their work on the gallery."""
    rows = np.random.default_rng(0).normal(size=(3, 2000, 300))
    CMAE(noise=0.1, dim=dim).fit(rows[0], rows[0] + rows[1], rows[0] + rows[2]).save(SCRATCH / f"model{dim}")
    return SCRATCH / f"model{dim}"


def add_codes(gallery: Gallery, codes: np.ndarray, start: int = 0) -> None:
    numbers = range(start, start + len(codes))
    pids, camids = [number // PER_PERSON for number in numbers], [number % CAMERAS for number in numbers]
    gallery.add(codes, map(str, numbers), pids, camids, times=[START + number for number in numbers])


def calibrate_gallery(gallery: Gallery, sample: np.ndarray) -> None:
    gallery.attach(Matcher.load(save_model(gallery.dim)))
    gallery.recall = 0.95
    gallery.calibrate(sample)


def measure_cpu_seconds(job: Callable[[], object], repeats: int = 1) -> float:
    return measure_seconds(job, repeats, time.process_time)


@cache
def build_gallery(kind: str, count: int) -> tuple[Path, np.ndarray, float]:
    """A gallery's file, probes that it was not calibrated on, and the seconds that its index took."""
    rng, path = np.random.default_rng(SEEDS[0]), SCRATCH / f"{kind}{count}"
    if kind == "falling":
        codes = draw_slowly_decaying_codes(count, 256, rng)
        sample, probes = np.split(draw_probes(codes[: CALIBRATING + MEASURING], rng), [CALIBRATING])
    else:
        codes, sample, probes = scale.draw_codes(count)
        probes = probes[::3][:MEASURING]
    gallery = Gallery(256)
    add_codes(gallery, codes)
    seconds = measure_cpu_seconds(partial(calibrate_gallery, gallery, sample))
    gallery.save(path)
    return path, probes, seconds


def time_single_searches(search: Callable[[np.ndarray], object], probes: np.ndarray) -> list[float]:
    return [measure_cpu_seconds(partial(search, probe[None])) for probe in probes]


def time_searches(search: Callable[[np.ndarray], object], probes: np.ndarray, singles: int, repeats: int) -> np.ndarray:
    """Seconds for one probe, and for all of them at once."""
    batch = measure_cpu_seconds(partial(search, probes), repeats)
    return np.array([np.median(time_single_searches(search, probes[:singles])), batch])


def compute_recall(found: np.ndarray, truth: np.ndarray) -> str:
    return f"{np.mean([np.isin(*pair) for pair in zip(truth, found.astype(int), strict=True)]):.3f}"


def find_nearest_people(flat: faiss.Index, probes: np.ndarray) -> np.ndarray:
    found = flat.search(probes, 10 * PER_PERSON)[1]
    return np.array([rows[np.sort(np.unique(rows // PER_PERSON, return_index=True)[1])[:10]] for rows in found])


def search_one_kind(kind: str) -> None:
    path, probes, build = build_gallery(kind, MILLION)
    gallery, flat, numbers = Gallery.open(path), faiss.IndexFlatL2(256), np.arange(MILLION)
    cold = time_single_searches(gallery.search, probes[:300])
    with gallery.store.lock_for_reading():
        codes = gallery.store.read_codes(list(map(str, range(MILLION))))
    flat.add(codes)
    bare, plain = (
        time_searches(partial(flat.search, k=10), probes, 15, 1),
        time_searches(gallery.search, probes, 200, 3),
    )

    print_header(f"A million codes, {kind}", "Recall@10", "One probe", "1,000 probes")
    print_row("`faiss.IndexFlatL2`", 1, f"{1000 * bare[0]:.0f} ms", f"{bare[1]:.1f} s")
    found = gallery.search(probes).keys
    print_row(
        "`recall=0.95`, times as fast",
        compute_recall(found, flat.search(probes, 10)[1]),
        *(f"{r:.1f}×" for r in bare / plain),
    )
    checked = probes[:500]
    for name, options, allowed in (
        ("by_person", {"by_person": True}, None),
        ("one camera of six", {"camid": 1}, numbers % CAMERAS == 1),
        ("all cameras but one", {"exclude_camid": 1}, numbers % CAMERAS != 1),
        ("the last tenth of the time", {"since": START + 0.9 * MILLION}, numbers >= 0.9 * MILLION),
        ("the last hundredth", {"since": START + 0.99 * MILLION}, numbers >= 0.99 * MILLION),
    ):
        if allowed is None:
            truth = find_nearest_people(flat, checked)
        else:
            truth = numbers[allowed][faiss.knn(checked, codes[allowed], 10)[1]]
        ratios = time_searches(partial(gallery.search, **options), probes, 200, 2) / plain
        found = gallery.search(checked, **options).keys
        print_row(f"{name}, times as long", compute_recall(found, truth), *(f"{ratio:.2f}×" for ratio in ratios))
    print(f"\nIndex and calibration: {build:.0f} s. {gallery.effort}")
    print(f"From a newly opened file, the first search takes {cold[0]:.2f} s, and the slowest of the next 299 takes")
    print(f"{max(cold[1:]) / bare[0]:.2f} times as long as `IndexFlatL2`'s.")


def search() -> None:
    search_one_kind("falling")


def search_real() -> None:
    search_one_kind("real")


def exact() -> None:
    """The same gallery without its index, and the searches from which a gallery calibrates itself."""
    path, probes, _ = build_gallery("falling", MILLION)
    gallery = Gallery.load(path)
    gallery.recall = None
    gallery.save(SCRATCH / "exact")
    first = measure_cpu_seconds(partial(Gallery.open(SCRATCH / "exact").search, probes[0]))
    (SCRATCH / "exact").unlink()
    plain = time_searches(gallery.search, probes[:200], 15, 1)
    print_header("Exact search of a million codes", "One probe", "200 probes")
    print_row("plain", f"{1000 * plain[0]:.0f} ms", f"{plain[1]:.1f} s")
    for options in ({"by_person": True}, {"camid": 1}, {"exclude_camid": 1}):
        ratios = time_searches(partial(gallery.search, **options), probes[:200], 15, 1) / plain
        print_row(f"{options}, times as long", *(f"{ratio:.2f}×" for ratio in ratios))
    gallery.recall = 0.95
    learning = time_single_searches(gallery.search, probes[:210])
    print(f"\nFrom a newly opened file, the first exact search takes {first:.2f} s.")
    print(f"Without `calibrate`, the slowest of 210 searches takes {max(learning) / plain[0]:.2f} times an exact one's")
    print(f"time, and the median {np.median(learning) / plain[0]:.2f}. Then: {gallery.effort}")


def run_command(*arguments: object) -> np.ndarray:
    """Seconds on the clock and of the processor, and peak megabytes, of one command."""
    command = [sys.executable, "-S", "-c", MEASURE, *COMMAND, *map(str, arguments)]
    return np.array(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split(), float)


def compare_commands(small: Path, large: Path, dim: int, repeats: int) -> None:
    """The best of several runs, taken in turn."""
    costs: dict[str, dict[Path, list[np.ndarray]]] = {}
    for turn in range(repeats):
        features = np.random.default_rng(turn).normal(size=(1, 300))
        np.savez(one := SCRATCH / "one.npz", features=features, keys=[f"new {turn}"])
        for path in (small, large):
            for name, arguments in {
                "`index` of one entry": ("index", save_model(dim), one, "--out", path),
                "`index --remove`": ("index", "--out", path, "--remove", f"new {turn}"),
                "`index --remove-person`": ("index", "--out", path, "--remove-person", 1000 + turn),
                "`search` of one probe": ("search", path, one),
                "`search --by-person --camera 1`": ("search", path, one, "--by-person", "--camera", 1),
            }.items():
                costs.setdefault(name, {}).setdefault(path, []).append(run_command(*arguments))
    sizes = [len(Gallery.open(path)) for path in (small, large)]
    print_header(f"{sizes[1]:,} against {sizes[0]:,} entries of {dim} values", "Clock", "Processor", "Peak memory")
    for name, runs in costs.items():
        small_costs, large_costs = (np.min(runs[path], axis=0) for path in (small, large))
        print_row(
            name,
            *(f"{large_costs[n]:.2f} s, {large_costs[n] / small_costs[n]:.2f}×" for n in (0, 1)),
            f"{large_costs[2]:.0f} MB",
        )
    print(f"\nThe file has {large.stat().st_size / sizes[1]:.0f} bytes an entry.")


def commands() -> None:
    compare_commands(build_gallery("falling", SMALL + 100)[0], build_gallery("falling", MILLION)[0], 256, 5)


def tenfold() -> None:
    """Ten million codes of 32 values, added to the file in steps."""
    rng, small, large = np.random.default_rng(SEEDS[0]), SCRATCH / "small", SCRATCH / "large"
    for path, count, step in ((small, SMALL + 100, SMALL + 100), (large, 10 * MILLION, MILLION // 2)):
        with Gallery.open(path, 32) as gallery:
            steps = []
            for start in range(0, count, step):
                codes = draw_slowly_decaying_codes(step, 32, rng)
                steps.append(measure_cpu_seconds(partial(add_codes, gallery, codes, start)))
            sample, probes = np.split(draw_probes(codes[: 2 * CALIBRATING], rng), 2)
            build = measure_cpu_seconds(partial(calibrate_gallery, gallery, sample))
            warm = time_searches(gallery.search, probes, 200, 2)
        np.savez(SCRATCH / "first.npz", features=np.ones((1, 300)), keys=["first"])
        _, first_seconds, first_megabytes = run_command("index", save_model(32), SCRATCH / "first.npz", "--out", path)
    compare_commands(small, large, 32, 1)
    print(f"Adding takes {sum(steps):.0f} s: {steps[0]:.1f} s for the first step, and {steps[-1]:.1f} s for the last.")
    print(f"Index and calibration: {build:.0f} s. A warm search takes {1000 * warm[0]:.1f} ms.")
    print(f"The first `index`, which calibrates the threshold: {first_seconds:.0f} s, {first_megabytes:.0f} MB.")


if __name__ == "__main__":
    main(search, exact, commands, search_real, tenfold)
